// Prepacked weights: what a plan computes once from its frozen inputs.
#pragma once

#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

namespace sol::client {

// The results of one plan's prepacking. On a device that tensors are copied to, it holds the frozen inputs too.
struct Prepacked {
  void add(int32_t buffer, std::shared_ptr<char> memory) {
    addresses.at(buffer) = memory.get();
    held.push_back(std::move(memory));
  }

  std::vector<void*> addresses;  // For each of the plan's buffers, or null.
  std::vector<std::shared_ptr<char>> held;
};

// Lets the plans of one model share their prepacked weights. It keeps none of them alive.
struct PrepackCache {
  std::mutex mutex;
  std::map<std::string, std::weak_ptr<char>> results;  // By a digest of the kernel and of what it read.
};

// Identifies one value of a frozen input.
struct InputVersion {
  const void* address;
  int64_t version;
};

}  // namespace sol::client
