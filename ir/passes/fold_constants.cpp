#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// The value of all of a node's elements, if that is known.
std::optional<Scalar> uniformValue(const Graph& graph, const Node& node) {
  if (node.op == Op::Extent && ExtentView{node}.size().isConstant()) return Scalar{ExtentView{node}.size().constant()};
  if (node.op == Op::Iota && node.type.shape[axisOf(node)] == 1) return Scalar{};
  std::vector<Scalar> operands;
  for (const NodeId operand : node.operands) {
    if (graph[operand].op != Op::Constant) break;
    operands.push_back(graph[operand].value);
  }
  if (operands.empty() || node.family() == Family::Control) return std::nullopt;
  if (node.family() == Family::View || node.op == Op::Gather) return operands.front();
  if (operands.size() < node.operands.size() || infoOf(node.op).isComposite()) return std::nullopt;
  if (node.family() == Family::Elementwise) {
    return apply(node.op, graph[node.operands.back()].type.dtype, node.type.dtype, operands);
  }
  const bool picksAnElement = (node.op == Op::ReduceMax || node.op == Op::ReduceMin) &&
                              provablyLess(0, product(graph[node.operands[0]].type.shape));
  return picksAnElement ? std::optional(operands.front()) : std::nullopt;
}

}  // namespace

Graph foldConstants(const Graph& graph) {
  return rewrite(graph, [](Graph& out, Node node) {
    const std::optional<Scalar> value = uniformValue(out, node);
    return value ? constant(out, node.type, *value).id : out.add(std::move(node));
  });
}

}  // namespace sol::ir
