// Tuning for plans that are in the store already. Processes that have loaded one keep what they have.
#pragma once

#include <atomic>
#include <thread>

#include "daemon/compile/plan_maker.h"

namespace sol::daemon {

// For `solctl tune`: the user's plans of one network. Returns a report.
std::string tuneNetwork(CompileServices& services, const RequestContext& context, wire::TuningRequest::Reader request,
                        const Listener& listener);

// Tunes the plans in the backlog while the machine is idle. Call it only on the event loop's thread.
class IdleTuning {
 public:
  explicit IdleTuning(CompileServices& services) : services_(services) {}

  // Call it every second. `busy` says whether the daemon is running a job.
  void tick(bool busy);
  // Stops the tuning in progress. What it has measured is kept.
  void yield();

 private:
  void work(const std::stop_token& stop, const TuningBacklog::Item& item);

  CompileServices& services_;
  double busySeconds_ = 0;  // machineBusySeconds() at the last tick.
  int quietTicks_ = 0;
  std::atomic<bool> working_ = false;
  std::atomic<int> setbacks_ = 0;  // Consecutive runs that left tuning unfinished. Each doubles the wait.
  std::jthread thread_;
};

}  // namespace sol::daemon
