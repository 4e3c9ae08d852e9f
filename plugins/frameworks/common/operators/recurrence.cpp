#include "plugins/frameworks/common/operators/recurrence.h"

#include "ir/core/verifier.h"
#include "ir/library/arrays.h"

namespace sol::frontend {

Value scanRows(Value first, Value sequence, const std::vector<Value>& arguments, const Step& step) {
  ir::Node node{Op::Scan, {first.id, sequence.id}};
  ir::Graph region;
  const auto argument = [&](const ir::Type& type) {
    return Value{&region, region.addInput(type, ir::axesBetween(0, type.rank()))};
  };
  const Value state = argument(first.node().type);
  const Value row = argument(take(sequence, 0, 0).node().type);
  std::vector<Value> inside;
  for (const Value outside : arguments) {
    node.operands.push_back(outside.id);
    inside.push_back(argument(outside.node().type));
  }
  region.addOutput(step(state, row, inside).id, ir::axesBetween(0, first.rank()));
  node.regions.push_back(std::make_shared<const ir::Graph>(std::move(region)));
  node.type = inferType(*first.graph, node);
  return {first.graph, first.graph->add(std::move(node))};
}

Value unroll(Sizes& sizes, Value first, Value sequence, const std::vector<Value>& arguments, const Step& step) {
  constexpr int64_t kMostSteps = 1024;
  const int64_t length = sizes.fix(sequence.shape().front());
  if (length < 1 || length > kMostSteps)
    fail(SOL_UNSUPPORTED, "it has gradients only for sequences of 1 to {} steps", kMostSteps);
  std::vector<Value> states;
  for (int64_t i = 0; i < length; ++i) {
    first = step(first, take(sequence, 0, i), arguments);
    states.push_back(withAxis(first, 0));
  }
  return concat(states, 0);
}

}  // namespace sol::frontend
