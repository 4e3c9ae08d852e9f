#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "daemon/worker/task.capnp.h"

namespace sol::daemon {

using TaskKind = wire::Task::Kind;

// Child processes that run plugins, started as they are needed. A worker that crashes or hangs fails its own task only.
class Workers {
 public:
  explicit Workers(int count);
  ~Workers();

  // Blocks until a worker has answered, so never call it on the event loop. A measurement waits until it runs alone.
  std::string run(TaskKind kind, const std::string& plugin, std::string_view payload);

  // Calls `body` for 0 to count - 1, on as many threads as there are workers, and throws the first failure.
  void forEach(size_t count, const std::function<void(size_t)>& body) const;

  // Ends the workers that have had nothing to do for a while.
  void dismissIdle();

 private:
  class Process;
  std::unique_ptr<Process> acquire(int slots);
  void release(int slots, std::unique_ptr<Process> process);

  const int count_;
  std::mutex turn_;  // Held while waiting for slots, so that small requests cannot starve a large one.
  std::mutex mutex_;
  std::condition_variable released_;
  int free_;
  std::vector<std::unique_ptr<Process>> idle_;
};

}  // namespace sol::daemon
