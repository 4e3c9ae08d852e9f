// What plans work out once from their frozen inputs.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>

#include "sdk/runtime.h"

namespace sol::client {

// Device memory that lasts for as long as any part of it is held.
struct Slab {
  Slab(const SolRuntimePlugin& runtime, size_t bytes) : queue(runtime, 1), memory(queue.allocate(bytes)) {}

  Queue queue;
  DeviceMemory memory;
};

// The result of each step of a plan's preparation, by its buffer.
struct Prepared : std::map<uint32_t, std::shared_ptr<char>> {};

// Lets the plans of one model share their prepared weights. It keeps none of them alive.
struct Shelf {
  std::mutex mutex;
  std::map<std::string, std::weak_ptr<char>> results;  // By a digest of the kernel and of what it read.
};

}  // namespace sol::client
