#pragma once

#include <list>
#include <memory>
#include <mutex>

#include "daemon/scheduling/request_context.h"

namespace sol::daemon {

// What the daemon is doing, and what it has done since it started. Any thread may call it.
class Activity {
 public:
  struct Totals {
    uint64_t hits = 0;
    uint64_t compiles = 0;
    uint64_t failures = 0;
    uint64_t cancelled = 0;
    uint64_t refused = 0;  // Refused because a user was at a limit.
    uint64_t kernelsCompiled = 0;
    uint64_t tuningTrials = 0;
    double secondsCompiling = 0;
    double secondsSaved = 0;  // What the hits' plans once took to make.
  };

  // A request that has missed the cache.
  struct Job {
    cache::User user;
    std::string name;
    std::string hash;
    std::string stage = "queued";
    unsigned done = 0;
    unsigned total = 0;
    Clock::time_point start = Clock::now();
  };

  // The job is listed for as long as the returned pointer lives. Change it only through update().
  std::shared_ptr<Job> begin(Job job) {
    const std::scoped_lock lock(mutex_);
    const auto place = jobs_.insert(jobs_.end(), std::move(job));
    return {&*place, [this, place](Job*) { update([&](Totals&) { jobs_.erase(place); }); }};
  }

  template <class Change>
  void update(Change&& change) {
    const std::scoped_lock lock(mutex_);
    change(totals_);
  }

  std::pair<Totals, std::list<Job>> snapshot() const {
    const std::scoped_lock lock(mutex_);
    return {totals_, jobs_};
  }

  const Clock::time_point start = Clock::now();

 private:
  mutable std::mutex mutex_;
  Totals totals_;
  std::list<Job> jobs_;
};

}  // namespace sol::daemon
