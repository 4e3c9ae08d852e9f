// Cuts a device's memory from a few large blocks, because drivers allocate slowly, and only so many times.
#pragma once

#include <list>
#include <map>
#include <mutex>

#include "sdk/runtime.h"

namespace sol::client {

// Memory may be let go of on any thread. All else needs the queue to oneself.
class Heap {
 public:
  explicit Heap(Queue& queue) : queue_(queue) {}

  // It must not outlive the heap. Once it is let go of, the queue's later work may use it.
  std::shared_ptr<char> allocate(size_t bytes);
  // Gives the driver back the blocks that are wholly free.
  void trim();

 private:
  struct Block {
    DeviceMemory memory;
    size_t bytes;
    std::map<size_t, size_t> gaps;  // Their starts and ends.
  };

  std::shared_ptr<char> take(size_t bytes);
  void giveBack(Block& block, size_t start, size_t end);

  Queue& queue_;
  std::mutex mutex_;
  std::list<Block> blocks_;
};

}  // namespace sol::client
