#include <utility>
#include "ir/core/text.h"
#include "ir/passes/kernels/plan_builder.h"

namespace sol::ir {
namespace {

// Call it once all buffers but the temporaries are there.
void begin(Plan& plan, const Graph& network, size_t outputs) {
  plan.inputs = static_cast<int>(network.inputs().size());
  plan.outputs = static_cast<int>(outputs);
  plan.firstTemporary = static_cast<int>(plan.buffers.size());
  plan.assumptions.assign(network.assumptions().begin(), network.assumptions().end());
  for (int i = 0; i < plan.inputs; ++i) plan.buffers[i].parameter = network.inputs()[i].parameter;
}

void addStage(PlanBuilder& out, const Graph& graph, const DeviceTraits& device, const std::vector<int>& inputs,
              const std::vector<int>& outputs, const std::set<int>& frozen) {
  for (const int input : out.addGraph(graph, device, inputs, outputs, frozen))
    out.plan.buffers[outputs[graph.inputs()[input].alias]].alias = inputs[input];
}

// Drops the copies to temporaries that nothing reads, such as those of a loop's last states, with their kernels.
Plan withoutIdleCopies(Plan plan) {
  std::vector<int> uses(plan.buffers.size());
  for (const Step& step : plan.steps) {
    for (const int buffer : step.buffers) ++uses[buffer];
  }
  const auto isIdle = [&](const Step& step) {
    return step.kind == SOL_STEP_COPY && step.buffers.back() >= plan.firstTemporary && uses[step.buffers.back()] == 1;
  };
  const auto idleIn = [&](int first, int count) {
    return static_cast<int>(std::ranges::count_if(std::span(plan.steps).subspan(first, count), isIdle));
  };
  for (Stage& stage : plan.backward) stage.firstStep -= idleIn(0, stage.firstStep);
  for (int i = 0; i < std::ssize(plan.steps); ++i) plan.steps[i].body -= idleIn(i + 1, plan.steps[i].body);
  std::erase_if(plan.steps, isIdle);

  std::vector<Kernel> kernels = std::exchange(plan.kernels, {});
  std::map<int, int> numbers;
  for (Step& step : plan.steps) {
    if (!step.isLaunch()) continue;
    const auto [entry, added] = numbers.emplace(step.kernel, plan.kernels.size());
    if (added) plan.kernels.push_back(std::move(kernels[step.kernel]));
    step.kernel = entry->second;
  }
  return plan;
}

}  // namespace

Step PlanBuilder::launchOf(Kernel kernel, Step launch) {
  const auto [entry, added] = known_.emplace(toText(kernel), plan.kernels.size());
  if (added) plan.kernels.push_back(std::move(kernel));
  launch.kernel = entry->second;
  return launch;
}

// Between equal layouts, one kernel for each dtype copies all shapes.
void PlanBuilder::addCopy(int from, int to) {
  const Buffer& source = plan.buffers[from];
  const Axes& order = plan.buffers[to].order;
  Step copy{.kind = SOL_STEP_COPY, .buffers = {from, to}, .elements = product(source.type.shape)};
  if (copy.elements == 0) return;
  const bool isFlat = source.order == order && provablyLess(0, copy.elements);
  Type type{source.type.dtype, isFlat ? Shape{copy.elements} : source.type.shape};
  if (isFlat) {
    copy.sizes = std::exchange(type.shape, {Size::symbol(0)});
  } else {
    type.shape = SymbolRenumbering(copy.sizes)(type.shape);
  }
  Kernel kernel;
  kernel.addOutput(kernel.addInput(type, isFlat ? Axes{0} : source.order), isFlat ? Axes{0} : order);
  plan.steps.push_back(launchOf(std::move(kernel), std::move(copy)));
}

Plan extractKernels(const Graph& graph, const DeviceTraits& device, const std::set<int>& frozen) {
  PlanBuilder out;
  const auto addPort = [&](const Port& port) { return out.addBuffer(graph[port.node].type, port.order); };
  const std::vector<int> inputs = mapped(graph.inputs(), addPort);
  const std::vector<int> outputs = mapped(graph.outputs(), addPort);
  begin(out.plan, graph, outputs.size());
  addStage(out, graph, device, inputs, outputs, frozen);
  out.plan.prepacking = static_cast<int>(out.prepacking.size());
  out.plan.steps.insert(out.plan.steps.begin(), out.prepacking.begin(), out.prepacking.end());
  return withoutIdleCopies(std::move(out.plan));
}

Plan extractKernels(const Graph& network, const Stages& stages, const DeviceTraits& device) {
  PlanBuilder out;
  out.plan.buffers = stages.buffers;
  begin(out.plan, network, stages.stages.front().outputs.size());
  addStage(out, stages.graphs.front(), device, stages.stages.front().inputs, stages.stages.front().outputs, {});
  for (size_t i = 1; i < stages.stages.size(); ++i) {
    out.plan.backward.emplace_back(stages.stages[i]).firstStep = static_cast<int>(out.plan.steps.size());
    addStage(out, stages.graphs[i], device, stages.stages[i].inputs, stages.stages[i].outputs, {});
  }
  return withoutIdleCopies(std::move(out.plan));
}

}  // namespace sol::ir
