#include "client/deploy/ports.h"

#include <algorithm>

#include "runtime/deployed/types.h"
#include "sdk/wire.h"
#include "support/text/text.h"

namespace sol::deploy {
namespace {

std::vector<std::pair<std::string, uint32_t>> outputsOf(const FrozenModel& frozen, const FlatPlan& plan) {
  if (!frozen.outputs.empty() || !frozen.state.empty()) return frozen.outputs;
  std::vector<std::pair<std::string, uint32_t>> outputs;
  for (const int32_t buffer : plan.items(plan.stages().front().outputs))
    outputs.emplace_back(fmt::format("output_{}", outputs.size()), buffer);
  return outputs;
}

std::vector<std::string> shapeOf(const FlatPlan& plan, const SolBuffer& buffer) {
  std::vector<std::string> shape;
  for (const int32_t row : plan.items(buffer.shape)) {
    const SolSize& size = plan.size(row);
    shape.push_back(size.kind == SOL_SIZE_CONSTANT ? std::to_string(size.a)
                    : size.kind == SOL_SIZE_SYMBOL ? fmt::format("#{}", size.a)
                                                   : "?");
  }
  return shape;
}

// The dimensions in memory order, without those of size 1, whose places make no difference.
std::vector<int32_t> orderOf(const FlatPlan& plan, const SolBuffer& buffer) {
  const std::vector<std::string> shape = shapeOf(plan, buffer);
  std::vector<int32_t> order = vectorOf<int32_t>(plan.items(buffer.order));
  std::erase_if(order, [&](int32_t axis) { return shape[axis] == "1"; });
  return order;
}

// One call's new state is the next call's state as it lies in memory.
void requireSameLayout(const FlatPlan& plan, const SolBuffer& state, const SolBuffer& update) {
  const bool hasSameType = state.dtype == update.dtype && shapeOf(plan, state) == shapeOf(plan, update);
  if (!hasSameType || orderOf(plan, state) != orderOf(plan, update))
    fail(SOL_UNSUPPORTED, "its plan changes the dtype, the shape or the layout of its state");
}

Port portOf(const std::string& name, const FlatPlan& plan, uint32_t number) {
  const SolBuffer& buffer = plan.buffers()[number];
  Port port{name, static_cast<DType>(buffer.dtype), shapeOf(plan, buffer)};
  if (!std::ranges::is_sorted(orderOf(plan, buffer)))
    fail(SOL_UNSUPPORTED, "\"{}\" is not in row-major order", printable(name));
  if (port.shape.size() > SOL_MAX_RANK)
    fail(SOL_UNSUPPORTED, "\"{}\" is past the limit of {} dimensions", printable(name), SOL_MAX_RANK);
  return port;
}

// Describes a model input. One that the plan does not read may have any shape.
Port inputOf(const FrozenModel& frozen, const FlatPlan& plan, uint32_t number) {
  const auto& [name, example] = frozen.inputs[number];
  const auto source = std::ranges::find(frozen.sources, number);
  if (source == frozen.sources.end()) return {name, example.dtype, std::vector<std::string>(example.shape.size(), "?")};
  Port port = portOf(name, plan, source - frozen.sources.begin());
  const auto suits = [](const std::string& size, int64_t given) {
    return std::isdigit(size.front()) == 0 || size == std::to_string(given);
  };
  if (port.dtype != example.dtype || !std::ranges::equal(port.shape, example.shape, suits))
    fail(SOL_INVALID, "the input \"{}\" takes {}, and got {}", printable(name), port.type(), example.text());
  return port;
}

}  // namespace

std::string Port::type() const { return fmt::format("{}[{}]", longNameOf(dtype), fmt::join(shape, ", ")); }

Signature::Signature(const Method& method, const FlatPlan& plan) : name(method.name) {
  for (uint32_t i = 0; i < method.inputs.size(); ++i) inputs.push_back(inputOf(method.plans.front(), plan, i));
  for (const auto& [title, buffer] : outputsOf(method.plans.front(), plan))
    outputs.push_back(portOf(title, plan, buffer));
}

Port portOf(const StateTensor& tensor) {
  const auto& [name, array] = tensor.initial;
  if (array.shape.size() > SOL_MAX_RANK)
    fail(SOL_UNSUPPORTED, "\"{}\" is past the limit of {} dimensions", printable(name), SOL_MAX_RANK);
  Port port{name, array.dtype};
  for (const int64_t size : array.shape)
    port.shape.push_back(std::ssize(port.shape) == tensor.batchAxis ? "?" : std::to_string(size));
  return port;
}

std::vector<int64_t> requireDeployable(const FrozenModel& frozen, const FlatPlan& plan) {
  if (plan.stages().size() > 1) fail(SOL_UNSUPPORTED, "it asks for gradients, and a deployed model only infers");
  if (plan.inputs() != std::ssize(frozen.sources))
    fail(SOL_INVALID, "the model takes {} inputs, and got {}", plan.inputs(), frozen.sources.size());
  for (const SolSymbol& symbol : plan.items<SolSymbol>(plan->symbols)) {
    if (frozen.isWeight(symbol.input)) fail(SOL_UNSUPPORTED, "one of its variable sizes is no dimension of an input");
  }
  for (uint32_t i = 0; i < frozen.inputs.size(); ++i) inputOf(frozen, plan, i);  // For its checks.
  for (int32_t i = 0; i < plan.inputs(); ++i) {
    if (frozen.isState(i) && frozen.stateAt(i).update >= 0)
      requireSameLayout(plan, plan.buffers()[i], plan.buffers()[frozen.stateAt(i).update]);
  }
  std::vector<int64_t> results;
  for (const auto& [name, buffer] : outputsOf(frozen, plan)) {
    portOf(name, plan, buffer);  // For its checks.
    results.push_back(buffer);
  }
  for (const int32_t output : plan.items(plan.stages().front().outputs)) {
    if (std::ranges::count(results, output) + std::ranges::count(frozen.state, output, &StateUse::update) == 0)
      fail(SOL_UNSUPPORTED, "it changes its own state or asserts something, which a deployed model cannot");
  }
  return results;
}

}  // namespace sol::deploy
