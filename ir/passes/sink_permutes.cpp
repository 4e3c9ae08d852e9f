#include <algorithm>

#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// Whether `id` is a matmul, perhaps with biases added or factors applied, that has one user.
bool endsMatmul(const Graph& graph, NodeId id, const std::vector<int>& uses) {
  while (uses[id] == 1 && (graph[id].op == Op::Add || graph[id].op == Op::Mul)) id = graph[id].operands.front();
  return uses[id] == 1 && graph[id].op == Op::Matmul;
}

// `x` permuted, with a broadcast left outermost, where other passes look for it.
Value permutedOperand(Value x, const Axes& axes) {
  const Node node = x.node();
  if (node.op == Op::Constant) return constant(*x.graph, {x.dtype(), pick(x.shape(), axes)}, node.value);
  if (node.op != Op::Broadcast) return permute(x, axes);
  return broadcast(permute({x.graph, node.operands.front()}, axes), pick(node.type.shape, axes));
}

}  // namespace

Graph sinkPermutes(const Graph& graph) {
  const std::vector<int> uses = useCounts(graph);
  std::set<NodeId> sinking;  // The nodes that are a permuted epilogue in the new graph.
  return rewriteInformed(graph, [&](Graph& out, Node node, NodeId id) {
    const std::vector<NodeId>& operands = graph[id].operands;
    if (node.op == Op::Permute && endsMatmul(graph, operands.front(), uses)) sinking.insert(id);
    const auto moved = std::ranges::find_if(operands, [&](NodeId x) { return sinking.contains(x) && uses[x] == 1; });
    if (moved == operands.end() || (node.op != Op::Add && node.op != Op::Mul)) return out.add(std::move(node));
    const size_t side = moved - operands.begin();
    const Node view = out[node.operands[side]];
    if (view.op != Op::Permute) return out.add(std::move(node));
    std::vector<Value> terms(2, permutedOperand({&out, node.operands[1 - side]}, inverse(axesOf(view))));
    terms[side] = {&out, view.operands.front()};
    sinking.insert(id);
    return permute(make(node.op, terms), axesOf(view)).id;
  });
}

}  // namespace sol::ir
