#include "plugins/frameworks/pytorch/gradients.h"

#include <algorithm>

#include "plugins/frameworks/pytorch/call.h"

namespace sol::pytorch {

bool Gradients::reach(const std::vector<Value>& operands) {
  return std::ranges::any_of(operands, [&](Value operand) { return activity_.of(operand.id); });
}

Value Gradients::connect(Value result, const std::vector<Value>& operands, ir::NodeId first) {
  if (!isFloat(result.dtype())) return result;
  std::set<ir::NodeId> reached{result.id};
  for (ir::NodeId id = result.id; id >= first; --id) {
    const ir::Node& node = graph_[id];
    if (!reached.contains(id) || !activity_.of(id)) continue;
    require(!lacksGradient(node.op), "SOL lacks its gradient");
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (activity_.flows(node, i)) reached.insert(node.operands[i]);
    }
  }
  // Nodes that an earlier call has made too hide the way to the operands.
  const bool hidden = std::ranges::any_of(reached, [&](ir::NodeId id) {
    return id < first && activity_.of(id) && std::ranges::count(operands, id, &Value::id) == 0;
  });
  Value standIn = cast(result, widened(result.dtype()));
  bool level = false;
  for (const Value operand : operands) {
    if (hidden || reached.contains(operand.id) || !activity_.of(operand.id)) continue;
    const Value none = select(constant(graph_, {DType::Bool, {}}, {}), cast(operand, standIn.dtype()), 0);
    standIn = standIn + reshape(reduce(Op::ReduceSum, none, ir::axesBetween(0, none.rank())), {});
    level = true;
  }
  return level ? customGradient(result, cast(standIn, result.dtype())) : result;
}

Value Gradients::distinct(int64_t id, Value value) {
  return exposed_.contains(id) && activity_.of(value.id) ? make(Op::CustomGradient, {value, value}, {tags_++}) : value;
}

}  // namespace sol::pytorch
