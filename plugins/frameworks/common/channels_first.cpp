#include "plugins/frameworks/common/channels_first.h"

#include <algorithm>

#include "plugins/frameworks/common/sizes.h"

namespace sol::frontend {
namespace {

using ir::Family;
using ir::Graph;
using ir::Node;
using ir::NodeId;

Value operandOf(Value x) { return {x.graph, x.node().operands.front()}; }

Value reshaped(Value x, const Shape& shape) { return reshape(x.node().op == Op::Reshape ? operandOf(x) : x, shape); }

// Permutes x, merging the permutation into its producer where possible.
Value permuted(Value x, const Axes& order) {
  const Node& node = x.node();
  const Shape shape = pick(x.shape(), order);
  if (node.op == Op::Permute) return permute(operandOf(x), axesOf(pick(node.attributes, order)));
  if (node.op == Op::Constant) return constant(*x.graph, {x.dtype(), shape}, node.value);
  if (node.op == Op::Broadcast) return broadcast(permuted(operandOf(x), order), shape);
  return std::ranges::count(shape, 1) + 1 >= x.rank() ? reshaped(x, shape) : permute(x, order);
}

class Rewriter {
 public:
  NodeId operator()(Graph& graph, Node node, NodeId /*original*/) {
    if (node.op == Op::Permute && isTurnedImage(graph, node.operands[0]))
      return permuted({&graph, node.operands[0]}, axesOf(node)).id;
    if (node.op == Op::Conv) absorbPadding(graph, node);
    const auto turned = std::ranges::find_if(node.operands, [&](NodeId id) { return isTurnedImage(graph, id); });
    if (turned == node.operands.end() || !commutes(node)) return add(graph, node);
    const Axes outwards = axesOf(graph[*turned].attributes);
    const Axes inwards = inverse(outwards);
    for (NodeId& operand : node.operands) {
      if (graph[operand].type.rank() > 0) operand = permuted({&graph, operand}, inwards).id;
    }
    node.type.shape = pick(node.type.shape, inwards);
    node.attributes = attributesInside(node, outwards);
    const NodeId inside = graph.add(node);
    images_.insert(inside);
    return permute({&graph, inside}, outwards).id;
  }

 private:
  NodeId add(Graph& graph, const Node& node) {
    const NodeId id = graph.add(node);
    const bool follows =
        commutes(node) && std::ranges::any_of(node.operands, [&](NodeId x) { return images_.contains(x); });
    if (follows || node.op == Op::Conv || node.op == Op::PoolMax || node.op == Op::PoolSum) images_.insert(id);
    return id;
  }

  static bool commutes(const Node& node) {
    if (node.op == Op::CustomGradient && !node.attributes.empty()) return false;  // It marks an output.
    return node.family() == Family::Elementwise || node.op == Op::Pad || node.op == Op::Concat ||
           node.op == Op::Slice || node.op == Op::Broadcast ||
           (node.family() == Family::Reduction && !infoOf(node.op).isComposite());
  }

  bool isTurnedImage(const Graph& graph, NodeId id) const {
    return graph[id].op == Op::Permute && graph[id].attributes.front() == 0 && graph[id].attributes.back() == 1 &&
           images_.contains(graph[id].operands[0]);
  }

  static Shape attributesInside(const Node& node, const Axes& outwards) {
    if (node.family() == Family::Elementwise) return node.attributes;
    Shape inside = node.attributes;
    const size_t rank = outwards.size();
    for (size_t i = 0; i < inside.size(); ++i) {
      if (node.op == Op::Pad || node.op == Op::Slice)
        inside[i / rank * rank + outwards[i % rank]] = node.attributes[i];
      else
        inside[i] = outwards[node.attributes[i].constant()];
    }
    if (node.family() == Family::Reduction) std::ranges::sort(inside);
    return inside;
  }

  static void absorbPadding(Graph& graph, Node& conv) {
    for (;;) {
      Value x{&graph, conv.operands[0]};
      const bool turned = x.node().op == Op::Permute;
      const Axes order = turned ? axesOf(x.node().attributes) : ir::axesBetween(0, x.rank());
      if (turned) x = operandOf(x);
      if (x.node().op != Op::Pad) return;
      const Node& filling = graph[x.node().operands[1]];
      if (filling.op != Op::Constant || filling.value != ir::Scalar()) return;
      const Shape before = pick(x.node().attributes, order);
      for (int axis = 0; axis < x.rank(); ++axis) {
        const Size after = x.shape()[order[axis]] - operandOf(x).shape()[order[axis]] - before[axis];
        for (const Size& amount : {before[axis], after}) {
          if (!amount.isConstant() || amount.constant() < 0 || (axis < 2 && amount != 0)) return;
        }
      }
      const int spatial = x.rank() - 2;
      for (int i = 0; i < spatial; ++i)
        conv.attributes[2 * spatial + i] = conv.attributes[2 * spatial + i] + before[i + 2];
      conv.operands[0] = permute(operandOf(x), order).id;
    }
  }

  std::set<NodeId> images_;
};

}  // namespace

Graph withChannelsFirst(const Graph& graph) {
  return rewriteInformed(withEachRegion(graph, withChannelsFirst), Rewriter());
}

}  // namespace sol::frontend
