#pragma once

#include <condition_variable>
#include <list>
#include <map>
#include <memory>
#include <mutex>

#include "daemon/scheduling/request_context.h"

namespace sol::daemon {

// Shares a number of slots between users. Each user has a queue, and a free slot goes to the user with the fewest.
//
// A user who has none gets one even if all are taken, so nobody can starve another. The exception is work that must run
// alone: it delays such a user, or is delayed itself, for at most `grace`.
class FairQueue {
 public:
  using Slot = std::shared_ptr<void>;  // Holds the slot.

  FairQueue(size_t slots, size_t perUser, std::chrono::milliseconds grace = std::chrono::seconds(2))
      : slots_(slots), perUser_(perUser), grace_(grace) {}

  // Blocks until a slot is free, and throws if the request ends first. With `alone`, it takes all the slots.
  Slot take(const RequestContext& context, bool alone = false);

  size_t waiting() const;

 private:
  struct Waiter {
    bool alone;
    Clock::time_point since = Clock::now();
    bool granted = false;
    std::condition_variable_any wake;
  };
  struct Queue {
    std::list<Waiter*> waiters;
    size_t running = 0;
  };

  Queue* next();
  void dispatch();
  void leave(cache::User user, bool alone);

  const size_t slots_;
  const size_t perUser_;
  const std::chrono::milliseconds grace_;
  mutable std::mutex mutex_;
  std::map<cache::User, Queue> queues_;
  size_t taken_ = 0;
  size_t solitary_ = 0;  // Those that run alone, or wait to.
};

}  // namespace sol::daemon
