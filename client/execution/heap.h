// Suballocates device memory from a few large blocks, because drivers' allocations are slow and limited in number.
#pragma once

#include <list>
#include <map>
#include <mutex>

#include "support/host/device_queue.h"

namespace sol::client {

// Memory may be released on any thread. Everything else needs exclusive use of the queue.
class Heap {
 public:
  explicit Heap(Queue& queue) : queue_(queue) {}

  // The memory must not outlive the heap. Once it is released, the queue's later work may reuse it.
  std::shared_ptr<char> allocate(size_t bytes);
  // Gives the driver back the blocks that are wholly free.
  void trim();

 private:
  struct Block {
    DeviceMemory memory;
    size_t bytes;
    std::map<size_t, size_t> gaps;  // The free ranges, from start to end.
  };

  std::shared_ptr<char> take(size_t bytes);
  void giveBack(Block& block, size_t start, size_t end);

  Queue& queue_;
  std::mutex mutex_;
  std::list<Block> blocks_;
};

}  // namespace sol::client
