// Asks the daemon for plans, loads them, and keeps count. Python, the C API and solctl all go through here.
#pragma once

#include <atomic>

#include "client/execution/executable.h"
#include "client/plans/place.h"

namespace sol::client {

// The compile counters of sol.stats(). Thread-safe.
class CompileCounters {
 public:
  void add(const CompileRequest& request, const Compiled& compiled);
  // With their names, in the order of sol.stats().
  std::vector<std::pair<std::string, uint64_t>> list() const;

 private:
  std::atomic<uint64_t> networksCompiled_ = 0;
  std::atomic<uint64_t> networkHits_ = 0;
  std::atomic<uint64_t> kernelsCompiled_ = 0;
  std::atomic<uint64_t> kernelHits_ = 0;
  std::atomic<uint64_t> tuningTrials_ = 0;
};

CompileCounters& processCounters();

// Asks the daemon for a plan, and adds to processCounters().
Compiled requestPlan(const CompileRequest& request, const Observer& observer);
std::shared_ptr<Executable> loadPlan(const CompileRequest& request, const Compiled& compiled, bool lazily);

// Requests and loads the plans of one model, and keeps counters for that model too. Thread-safe.
class PlanSource {
 public:
  // `settings` lacks the network and the place.
  PlanSource(CompileRequest settings, Observer observer)
      : settings_(std::move(settings)), observer_(std::move(observer)) {}

  Compiled compile(const NetworkRequest& network, const Place& place);
  std::shared_ptr<Executable> load(const NetworkRequest& network, const Place& place);

  const Observer& observer() const { return observer_; }
  const CompileRequest& settings() const { return settings_; }
  const CompileCounters& counters() const { return counters_; }
  std::vector<std::string> hashes() const;

 private:
  CompileRequest requestFor(const NetworkRequest& network, const Place& place) const;

  const CompileRequest settings_;
  const Observer observer_;
  CompileCounters counters_;
  mutable std::mutex mutex_;
  std::vector<std::string> hashes_;
};

}  // namespace sol::client
