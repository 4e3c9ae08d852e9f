#pragma once

#include <chrono>
#include <stop_token>

#include "cache/store/entry.h"
#include "sdk/error.h"
#include "support/text/quantity.h"

namespace sol::daemon {

using Clock = std::chrono::steady_clock;

inline double secondsSince(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

// The request was cancelled or timed out. The work itself has not failed, so any other waiter takes it over.
class Abandoned : public Error {
 public:
  using Error::Error;
};

// The user that work is done for, with its cancellation token and its time limit.
struct RequestContext {
  cache::User user = cache::kOwner;
  std::stop_token stop;  // Requested when the client leaves.
  double limitSeconds = 1e9;
  Clock::time_point start = Clock::now();

  bool over() const { return stop.stop_requested() || secondsSince(start) > limitSeconds; }

  void check() const {
    if (stop.stop_requested()) throw Abandoned(SOL_UNAVAILABLE, "the client has left");
    if (!over()) return;
    throw Abandoned(SOL_INVALID, fmt::format("the request has taken more than the limit of {} (limits.compile_time)",
                                             secondsText(limitSeconds)));
  }
};

}  // namespace sol::daemon
