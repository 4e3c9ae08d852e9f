#pragma once

#include <chrono>
#include <functional>

#include "runtime/executor/executor.h"
#include "support/host/device_queue.h"

namespace sol::client {

// Lets a caller end a long run between two steps. Launches are only enqueued, so it has to wait for the queue to notice
// that time has passed. It does so ever more rarely, until the work between two waits takes a noticeable time.
class Interruption {
 public:
  // `poll` throws to end the run. A queue that is a framework's stream is null, and is never waited for.
  Interruption(const std::function<void()>& poll, Queue* queue) : poll_(poll), queue_(queue) {}

  void attachTo(SolRun& run) {
    run.goes_on_data = this;
    run.goes_on = [](void* self) { return static_cast<Interruption*>(self)->goesOn(); };
  }

  // Call it once the queue has finished.
  void rethrow() const {
    if (cause_) std::rethrow_exception(cause_);
  }

 private:
  using Clock = std::chrono::steady_clock;
  static constexpr std::chrono::milliseconds kPeriod{20};

  bool goesOn() try {
    if (++pauses_ < stride_) return true;
    pauses_ = 0;
    if (queue_ != nullptr) queue_->finish();
    if (const Clock::time_point now = Clock::now(); now - last_ < kPeriod) {
      stride_ *= 4;
    } else {
      last_ = now;
      poll_();
    }
    return true;
  } catch (...) {
    cause_ = std::current_exception();
    return false;
  }

  const std::function<void()>& poll_;
  Queue* queue_;
  int64_t pauses_ = 0;
  int64_t stride_ = 2;
  Clock::time_point last_ = Clock::now();
  std::exception_ptr cause_;
};

}  // namespace sol::client
