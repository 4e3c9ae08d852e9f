// Tuning for plans that are in the store already. Processes that have loaded one keep what they have.
#pragma once

#include <atomic>
#include <thread>

#include "daemon/plan_maker.h"

namespace sol::daemon {

// For `solctl tune`: the user's plans of one network. Returns a report.
std::string tuneNetwork(Services& services, const Ticket& ticket, wire::TuningRequest::Reader request,
                        const Listener& listener);

// Works off the backlog while the machine has nothing else to do. All of it belongs to the loop's thread.
class IdleTuning {
 public:
  explicit IdleTuning(Services& services) : services_(services) {}

  // Every second. `busy` says whether the daemon has a job in hand.
  void tick(bool busy);
  // Gives way at once. What it has measured is kept.
  void yield();

 private:
  void work(const std::stop_token& stop, const Backlog::Item& item);

  Services& services_;
  double busySeconds_ = 0;  // The machine's, at the last tick.
  int quietTicks_ = 0;
  std::atomic<bool> working_ = false;
  std::atomic<int> setbacks_ = 0;  // In a row. Each doubles the wait.
  std::jthread thread_;
};

}  // namespace sol::daemon
