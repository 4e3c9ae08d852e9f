// momentsOf() measures from a row's first element, which only one thread of a workgroup has. To read it again, the row
// would have to be in memory, so what computes the row could not join the kernel. Its largest element serves as well.
#include <algorithm>
#include <set>
#include "ir/library/layers.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

constexpr int64_t kLongestHeldRow = 16384;

// The x of a mean of x - origin along the last axis.
std::optional<Value> rowsIn(Value offset) {
  const auto operandOf = [](Value x) { return Value{x.graph, x.node().operands.front()}; };
  if (offset.node().op != Op::Div) return std::nullopt;
  const Value sum = operandOf(offset);
  if (sum.node().op != Op::ReduceSum || operandOf(sum).node().op != Op::Sub) return std::nullopt;
  const Value x = operandOf(operandOf(sum));
  const bool areRows = x.rank() > 0 && sum.node().attributes == Shape{x.rank() - 1} && x.shape().back().isConstant();
  const bool areHeld = areRows && x.shape().back().constant() > 1 && x.shape().back().constant() <= kLongestHeldRow;
  return areHeld ? std::optional(x) : std::nullopt;
}

// For the mean or the scale of some moments, the offset from which it is made.
NodeId offsetIn(const Graph& graph, const Node& node) {
  if (node.op != Op::Select) return node.operands.front();
  const Node& test = graph[node.operands.front()];
  return test.op == Op::Less && graph[test.operands[1]].op == Op::Abs ? graph[test.operands[1]].operands[0]
                                                                      : node.operands[0];
}

}  // namespace

Graph centreOnMaxima(const Graph& graph) {
  std::set<NodeId> returned;  // Another stage may go on from these, and would come to another scale.
  return rewriteInformed(graph, [&](Graph& out, const Node& node, NodeId id) {
    const NodeId kept = out.add(node);
    if (std::ranges::count(graph.outputs(), id, &Port::node) > 0) returned.insert(kept);
    if (node.op != Op::Add && node.op != Op::Select) return kept;
    std::optional<Value> x = rowsIn({&out, offsetIn(out, node)});
    if (!x && node.op == Op::Add) x = rowsIn({&out, node.operands[1]});
    if (!x) return kept;
    // Equal nodes are one node, so building the moments again shows whether this is one of theirs.
    out.setCheckpoint(node.checkpoint);
    const Axes axes{x->rank() - 1};
    const Moments before = momentsOf(*x, axes);
    const Value origin = firstAlong(*x, axes);
    const Value offset = mean(*x - origin, axes);
    const bool isShared = returned.contains(origin.id) || returned.contains(offset.id) ||
                          returned.contains(offset.node().operands.front());
    const Moments after = isShared ? before : momentsFrom(reduce(Op::ReduceMax, *x, axes), *x, axes);
    out.setCheckpoint(0);
    return kept == before.mean.id ? after.mean.id : kept == before.scale.id ? after.scale.id : kept;
  });
}

}  // namespace sol::ir
