#include "client/plans/plan_source.h"

#include <algorithm>

#include "client/remote/remote.h"

namespace sol::client {

// A plan that is only tuned further has been counted before.
void CompileCounters::add(const CompileRequest& request, const Compiled& compiled) {
  if (!request.tuneMore && compiled.hit) ++networkHits_;
  if (!request.tuneMore && !compiled.hit) ++networksCompiled_;
  kernelsCompiled_ += compiled.kernelsCompiled;
  kernelHits_ += compiled.kernelHits;
  tuningTrials_ += compiled.tuningTrials;
}

std::vector<std::pair<std::string, uint64_t>> CompileCounters::list() const {
  return {{"networks_compiled", networksCompiled_},
          {"network_hits", networkHits_},
          {"kernels_compiled", kernelsCompiled_},
          {"kernel_hits", kernelHits_},
          {"tuning_trials", tuningTrials_}};
}

CompileCounters& processCounters() {
  static CompileCounters counters;
  return counters;
}

Compiled requestPlan(const CompileRequest& request, const Observer& observer) {
  Compiled compiled = compile(request, observer);
  processCounters().add(request, compiled);
  return compiled;
}

std::shared_ptr<Executable> loadPlan(const CompileRequest& request, const Compiled& compiled, bool lazily) {
  const Place& place = request.place;
  const bool isWide = request.compilerOptions.find(kWideOffsets) != std::string::npos;
  const bool runsOften =
      request.precision.purpose == Precision::Purpose::Run || request.precision.purpose == Precision::Purpose::Import;
  return std::make_shared<Executable>(compiled.executable,
                                      Executable::Options{.device = place.remote.value_or(place.index),
                                                          .runtime = place.remote ? &remoteRuntime() : nullptr,
                                                          .zeroCopy = place.zeroCopy,
                                                          .frozen = request.network.frozen,
                                                          .loadsLazily = lazily,
                                                          .mostElements = isWide ? kMaxWideElements : kMaxElements,
                                                          .keepsArena = runsOften});
}

CompileRequest PlanSource::requestFor(const NetworkRequest& network, const Place& place) const {
  CompileRequest request = settings_;
  request.network = network;
  request.place = place;
  return request;
}

Compiled PlanSource::compile(const NetworkRequest& network, const Place& place) {
  Compiled compiled = requestPlan(requestFor(network, place), observer_);
  counters_.add(settings_, compiled);
  const std::scoped_lock lock(mutex_);
  if (std::ranges::count(hashes_, compiled.hash) == 0) hashes_.push_back(compiled.hash);
  return compiled;
}

std::shared_ptr<Executable> PlanSource::load(const NetworkRequest& network, const Place& place) {
  return loadPlan(requestFor(network, place), compile(network, place), true);
}

std::vector<std::string> PlanSource::hashes() const {
  const std::scoped_lock lock(mutex_);
  return hashes_;
}

}  // namespace sol::client
