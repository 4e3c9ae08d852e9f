#pragma once

#include "client/flow/request.h"
#include "client/place.h"

namespace sol::client {

// Gets one model's plans from the daemon, and keeps count. Several threads may use it.
class PlanSource {
 public:
  // `settings` lacks the model and the place.
  PlanSource(CompileRequest settings, Observer observer)
      : settings_(std::move(settings)), observer_(std::move(observer)) {}

  Compiled compile(const flow::PlanRequest& wanted, const Place& place);
  // It must not outlive this, or the place.
  flow::Planner planner(const Place& place);

  const Observer& observer() const { return observer_; }
  const CompileRequest& settings() const { return settings_; }
  std::vector<std::string> hashes() const;
  // Those of sol.stats() that are about compiles, in its order.
  using Counters = std::vector<std::pair<std::string, uint64_t>>;
  Counters counters() const;

 private:
  const CompileRequest settings_;
  const Observer observer_;
  mutable std::mutex mutex_;
  std::vector<Compiled> history_;  // Without their executables.
};

}  // namespace sol::client
