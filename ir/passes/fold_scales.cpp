#include "ir/library/arrays.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

int featureAxis(const Node& contraction) { return contraction.op == Op::Conv ? 1 : contraction.type.rank() - 1; }

// A contraction plus a bias, in the new graph.
struct Layer {
  Value product;
  std::optional<Value> bias;  // A vector.

  Value sum() const { return bias ? product + along(*bias, featureAxis(product.node()), product.rank()) : product; }

  Layer scaled(Value factors) const {
    Node node = product.node();
    const Value weights{product.graph, node.operands[1]};
    node.operands[1] = (weights * along(factors, node.op == Op::Conv ? 0 : weights.rank() - 1, weights.rank())).id;
    return {{product.graph, product.graph->add(node)}, bias ? std::optional(*bias * factors) : std::nullopt};
  }
};

// Whether `operand` broadcasts a frozen vector along the channel `axis`, or a frozen scalar.
bool isPerFeature(const Graph& graph, NodeId operand, int axis, const std::vector<bool>& frozen) {
  if (graph[operand].op != Op::Broadcast) return false;
  const NodeId source = graph[operand].operands.front();
  const Shape& shape = graph[source].type.shape;
  return frozen[source] && product(shape) == shape[axis];
}

}  // namespace

Graph foldScales(const Graph& graph, const std::set<int>& frozenInputs) {
  const std::vector<bool> frozen = frozenNodes(graph, frozenInputs);
  const std::vector<int> uses = useCounts(graph);
  std::map<NodeId, Layer> layers;
  return rewriteInformed(graph, [&](Graph& out, const Node& node, NodeId id) {
    const std::vector<NodeId>& operands = graph[id].operands;
    if ((node.op == Op::Conv || node.op == Op::Matmul) && frozen[operands[1]] && !isDequantized(graph, operands[1])) {
      return layers.emplace(id, Layer{{&out, out.add(node)}}).first->second.product.id;
    }
    const int sides = node.op == Op::Add || node.op == Op::Mul ? 2 : node.op == Op::Sub ? 1 : 0;
    for (int side = 0; side < sides; ++side) {
      const auto found = layers.find(operands[side]);
      if (found == layers.end() || uses[operands[side]] > 1) continue;
      Layer layer = found->second;
      const int axis = featureAxis(layer.product.node());
      if (!isPerFeature(graph, operands[1 - side], axis, frozen)) continue;
      Value term{&out, out[node.operands[1 - side]].operands.front()};
      term = broadcast(reshape(term, {product(term.shape())}), {node.type.shape[axis]});
      if (node.op == Op::Sub) term = -term;
      layer = node.op == Op::Mul ? layer.scaled(term) : Layer{layer.product, layer.bias ? *layer.bias + term : term};
      return layers.emplace(id, layer).first->second.sum().id;
    }
    return out.add(node);
  });
}

}  // namespace sol::ir
