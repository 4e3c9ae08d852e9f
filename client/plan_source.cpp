#include "client/plan_source.h"

#include <algorithm>
#include <random>

namespace sol::client {

Compiled PlanSource::compile(const flow::PlanRequest& wanted, const Place& place) {
  CompileRequest request = settings_;
  place.writeTo(request);
  std::tie(request.model, request.dimensions, request.frozen) =
      std::tie(wanted.model, wanted.dimensions, wanted.frozen);
  Compiled compiled = client::compile(request, observer_);
  const std::scoped_lock lock(mutex_);
  history_.push_back(
      {"", compiled.hash, compiled.hit, compiled.kernelsCompiled, compiled.kernelHits, compiled.tuningTrials});
  return compiled;
}

flow::Planner PlanSource::planner(const Place& place) {
  thread_local std::mt19937_64 seeds{std::random_device()()};
  return {[this, &place](const flow::PlanRequest& wanted) { return place.load(compile(wanted, place), wanted.frozen); },
          nullptr, seeds()};
}

std::vector<std::string> PlanSource::hashes() const {
  const std::scoped_lock lock(mutex_);
  std::vector<std::string> found;
  for (const Compiled& each : history_) {
    if (std::ranges::count(found, each.hash) == 0) found.push_back(each.hash);
  }
  return found;
}

PlanSource::Counters PlanSource::counters() const {
  const std::scoped_lock lock(mutex_);
  const auto sum = [&](auto part) {
    uint64_t total = 0;
    for (const Compiled& each : history_) total += each.*part;
    return total;
  };
  return {{"networks_compiled", history_.size() - sum(&Compiled::hit)},
          {"network_hits", sum(&Compiled::hit)},
          {"kernels_compiled", sum(&Compiled::kernelsCompiled)},
          {"kernel_hits", sum(&Compiled::kernelHits)},
          {"tuning_trials", sum(&Compiled::tuningTrials)}};
}

}  // namespace sol::client
