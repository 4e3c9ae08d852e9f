#include "client/python/native/graphs.h"
#include <array>

namespace sol::python {
namespace {

// What the host spends on a step, and what a quick GPU does in a second.
constexpr std::array kCallSeconds{20e-6, 50e-6, 110e-6, 60e-6, 90e-6};  // By SolFunction.
constexpr double kLaunchSeconds = 3e-6;
constexpr double kBytesPerSecond = 2e12;
// The host also runs Python, and so falls behind before its steps take as long as the device's.
constexpr double kLeastShareOfHost = 0.3;

}  // namespace

bool graphPays(const FlatPlan& plan, const SolStage& stage, const StageCalls& calls, const PlanSizes& sizes) {
  const auto secondsFor = [&](int32_t buffer) {
    return static_cast<double>(plan.bytesIn(buffer, sizes)) / kBytesPerSecond;
  };
  double host = 0;
  double device = 0;
  for (const SolStep& step : plan.items<SolStep>(stage.steps)) {
    host += step.kind == SOL_STEP_CALL ? kCallSeconds.at(sizes[plan.items(step.sizes).front()]) : kLaunchSeconds;
    for (const int32_t buffer : plan.items(step.buffers)) device += secondsFor(buffer);
  }
  // A graph's own memory is overwritten by the next replay, so the results that outlast the stage are copied out of it.
  double copies = 0;
  for (const int32_t buffer : plan.items(stage.outputs))
    copies += calls.allocated.contains(buffer) ? 2 * secondsFor(buffer) : 0;
  return host > kLeastShareOfHost * device && copies < host / 4;
}

nanobind::bytes graphKey(const PlanSizes& sizes, std::span<const SolView> inputs, std::span<const SolView> outputs,
                         const client::Executable::RunOptions& options) {
  std::vector<const void*> addresses{options.stream, options.arena};
  for (const std::span<const SolView> views : {inputs, outputs}) {
    for (const SolView& view : views) addresses.push_back(view.data);
  }
  if (options.prepacked != nullptr)
    addresses.insert(addresses.end(), options.prepacked->addresses.begin(), options.prepacked->addresses.end());
  std::string key(reinterpret_cast<const char*>(addresses.data()), addresses.size() * sizeof(void*));
  key.append(reinterpret_cast<const char*>(sizes.data()), sizes.size() * sizeof(int64_t));
  return nanobind::bytes(key.data(), key.size());
}

}  // namespace sol::python
