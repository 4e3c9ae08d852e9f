#include "client/deploy/quantized.h"

#include <algorithm>

#include "sdk/error.h"

namespace sol::deploy {
namespace {

using program::Array;

std::vector<Array> exportedBy(const client::Executable& executable, const FrozenModel& frozen, const PlanSizes& sizes) {
  const FlatPlan& plan = executable.plan();
  std::vector<SolView> inputs(plan.inputs());
  for (int32_t i = 0; i < plan.inputs(); ++i)
    inputs[i].data = frozen.isWeight(i) ? frozen.source(i).array.data.get() : nullptr;
  std::vector<Array> outputs;
  for (const int32_t buffer : plan.items(plan.stages().front().outputs)) {
    Layout layout = plan.layoutOf(buffer, sizes);
    outputs.push_back(Array::blank(layout.dtype, std::move(layout.shape)));
  }
  if (!executable.run(0, sizes, inputs, viewsOf(outputs))) fail(SOL_INTERNAL, "its weights cannot be quantized");
  return outputs;
}

}  // namespace

void addQuantizedWeights(FrozenModel& frozen, const client::NetworkRequest& network, const client::PlanSource& plans) {
  client::CompileRequest settings = plans.settings();
  settings.precision.purpose = client::Precision::Purpose::Export;
  settings.autotuning = false;
  settings.compilerOptions.clear();
  client::PlanSource exports(settings, {.waiting = plans.observer().waiting, .notice = plans.observer().notice});
  const auto executable = exports.load(network, {.threads = client::defaultThreads()});
  const std::vector<Array> arrays = exportedBy(*executable, frozen, executable->sizesAt(network.dimensions));

  const auto count = static_cast<uint32_t>(arrays.size());
  const auto firstOutput = static_cast<uint32_t>(frozen.sources.size());
  const auto first = static_cast<uint32_t>(frozen.inputs.size() + frozen.weights.size());
  for (uint32_t& source : frozen.sources) source += source >= first ? count : 0;
  for (auto& [name, buffer] : frozen.outputs) buffer += buffer >= firstOutput ? count : 0;
  for (StateUse& use : frozen.state) use.update += use.update >= 0 ? static_cast<int32_t>(count) : 0;
  for (uint32_t i = 0; i < count; ++i) {
    frozen.sources.push_back(first + i);
    frozen.weights.push_back({fmt::format("quantized.{}", i), arrays[i]});
  }
}

}  // namespace sol::deploy
