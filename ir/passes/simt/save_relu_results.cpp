#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// Whether the node is a normalization, scaled and shifted at most. The backward pass reads that one's input anyway.
bool isNormalized(const Graph& graph, NodeId id) {
  const auto passesOn = [&](const Node& node) {
    const bool isAffine = (node.op == Op::Add || node.op == Op::Mul) && graph[node.operands[1]].op == Op::Broadcast;
    return isAffine || node.op == Op::Cast;
  };
  while (passesOn(graph[id])) id = graph[id].operands.front();
  return graph[id].op == Op::Normalize;
}

}  // namespace

Graph saveReluResults(const Graph& graph) {
  return rewriteInformed(graph, [](Graph& out, Node node, NodeId) {
    const Value result{&out, out.add(node)};
    if (node.op != Op::Cast || !isHalf(node.type.dtype) || out[node.operands[0]].op != Op::Relu) return result.id;
    const Value x{&out, out[node.operands[0]].operands[0]};
    // Rounding must not have turned a positive number into 0.
    const bool isExact = x.node().op == Op::Cast && out[x.node().operands[0]].type == node.type;
    if (!isExact || isNormalized(out, x.id)) return result.id;
    out.setCheckpoint(node.checkpoint);
    const Value standIn = cast(select(lessEqual(cast(result, x.dtype()), 0), 0, x), node.type.dtype);
    const Value tracked = customGradient(result, standIn);
    out.setCheckpoint(0);
    return tracked.id;
  });
}

}  // namespace sol::ir
