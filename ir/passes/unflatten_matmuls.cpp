#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// Whether `id` is a 2-D matmul, perhaps with one broadcast row added or multiplied, and neither has another user.
bool isBareMatmul(const Graph& graph, NodeId id, const std::vector<int>& uses) {
  const Node& node = graph[id];
  if (uses[id] > 1 || node.type.rank() != 2) return false;
  if (node.op == Op::Matmul) return true;
  if (node.op != Op::Add && node.op != Op::Mul) return false;
  const Node& other = graph[node.operands[1]];
  return other.op == Op::Broadcast && graph[other.operands[0]].type.shape[0] == 1 &&
         graph[node.operands[0]].op == Op::Matmul && uses[node.operands[0]] == 1;
}

Value inShape(Value x, Shape shape) {
  const Node& node = x.node();
  const Value first{x.graph, node.operands[0]};
  const Value second{x.graph, node.operands[1]};
  if (node.op != Op::Matmul) return elementwise(node.op, {inShape(first, shape), {x.graph, second.node().operands[0]}});
  shape.back() = first.shape().back();
  return make(Op::Matmul, {reshape(first, shape), second});
}

}  // namespace

Graph unflattenMatmuls(const Graph& graph) {
  const std::vector<int> uses = useCounts(graph);
  return rewriteInformed(graph, [&](Graph& out, Node node, NodeId id) {
    if (node.op == Op::Reshape && node.type.rank() > 2 && isBareMatmul(graph, graph[id].operands[0], uses)) {
      const Value matrix{&out, node.operands[0]};
      const Size& features = matrix.shape().back();
      if (features == node.type.shape.back() && provablyLess(0, features)) return inShape(matrix, node.type.shape).id;
    }
    return out.add(std::move(node));
  });
}

}  // namespace sol::ir
