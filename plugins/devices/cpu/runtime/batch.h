#pragma once

#include <atomic>
#include <memory>
#include <span>
#include <vector>

#include "plugins/devices/cpu/entry.h"
#include "plugins/devices/cpu/runtime/memory.h"

namespace sol::cpu {

// Launches that run in order, in one parallel region. A launch starts when the tasks before it are done, and waits for
// no thread as such. So a thread that has lost its core between tasks holds nobody up.
class Batch {
 public:
  explicit Batch(unsigned threads) : claims_(threads) {}

  int threads() const { return static_cast<int>(claims_.size()); }

  void add(Entry task, Entry grid, std::span<void* const> buffers, std::span<const int64_t> sizes);
  // For a kernel that does not say how many arguments it has, which therefore cannot be copied.
  void runNow(Entry task, Entry grid, void* const* buffers, const int64_t* sizes);
  // Runs what has been added, and forgets it.
  void run();

 private:
  struct Launch {
    Entry task;
    size_t buffers;  // Where its own start.
    size_t sizes;
  };

  // One launch with several tasks, or several in a row with one each, which then count as one task.
  struct Phase {
    size_t begin;
    size_t end;
    int64_t tasks;
  };

  // Each thread starts on a share of a phase's tasks, and then takes from the others'.
  struct alignas(kCacheLine) Claim {
    std::atomic<uint64_t>
        state;  // The phase's number above the count of the tasks taken, so that it never needs a reset.
  };

  void run(void* const* buffers, const int64_t* sizes);
  void work(size_t thread, void* scratch);
  // Of the tasks in one thread's share. Negative if none is left.
  int64_t claim(size_t phase, size_t share);

  std::vector<Launch> launches_;
  std::vector<Phase> phases_;
  std::vector<void*> buffers_;
  std::vector<int64_t> sizes_;
  void* const* firstBuffer_ = nullptr;  // While it runs.
  const int64_t* firstSize_ = nullptr;
  size_t scratchEach_ = 0;
  size_t scratchBytes_ = 0;
  std::unique_ptr<void, void (*)(void*)> scratch_{nullptr, std::free};
  std::vector<Claim> claims_;
  std::atomic<int64_t> done_ = 0;
};

}  // namespace sol::cpu
