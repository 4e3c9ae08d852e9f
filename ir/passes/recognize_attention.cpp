// Finds softmax(query @ key * scale + biases) @ value. A mask that is applied with a select is not turned into a bias:
// the select would hide a NaN score, and an addition would not.
#include <algorithm>

#include "ir/library/layers.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// Attention's loops do not divide a head's features into blocks, as a matmul's do.
constexpr int64_t kWidestHead = 256;

// A tensor that is multiplied or divided by scalars.
struct Scaled {
  NodeId tensor;
  std::vector<std::pair<Op, NodeId>> factors;
};

struct Match {
  Scaled product;
  std::vector<NodeId> biases;
};

bool regroupsMatrices(const Graph& graph, const Node& node) {
  if (node.op != Op::Reshape) return false;
  const Shape& from = graph[node.operands[0]].type.shape;
  return from.size() >= 2 && node.type.rank() >= 2 && std::equal(from.end() - 2, from.end(), node.type.shape.end() - 2);
}

bool isOneNumber(const Graph& graph, const Node& node) {
  return node.op == Op::Constant || (node.op == Op::Broadcast && product(graph[node.operands[0]].type.shape) == 1);
}

class Matcher {
 public:
  explicit Matcher(const Graph& graph) : graph_(graph), uses_(useCounts(graph)) {}

  std::optional<Match> at(NodeId id) const {
    if (!isBatchedMatmul(id) || !isNarrow(id)) return std::nullopt;
    const NodeId weights = ungrouped(graph_[id].operands[0]);
    const Node& softmax = graph_[weights];
    if (softmax.op != Op::Softmax || uses_[weights] > 1 || softmax.attributes != Shape{softmax.type.rank() - 1})
      return std::nullopt;
    return scores(softmax.operands[0], kMostBiases);
  }

  // Peels scalar factors and reshapes off a node, for as long as the node has no other user.
  Scaled unscaled(NodeId id) const {
    Scaled found{ungrouped(id)};
    while (uses_[found.tensor] == 1) {
      const Node& node = graph_[found.tensor];
      if (node.op != Op::Mul && node.op != Op::Div) break;
      const int side = node.op == Op::Mul && isOneNumber(graph_, graph_[node.operands[0]]) ? 0 : 1;
      if (!isOneNumber(graph_, graph_[node.operands[side]])) break;
      found.factors.emplace_back(node.op, node.operands[side]);
      found.tensor = ungrouped(node.operands[1 - side]);
    }
    return found;
  }

 private:
  static constexpr int kMostBiases = 4;

  bool isBatchedMatmul(NodeId id) const {
    return graph_[id].op == Op::Matmul && graph_[graph_[id].operands[1]].type.rank() > 2;
  }

  bool isNarrow(NodeId id) const {
    const Size& width = graph_[id].type.shape.back();
    return width.isConstant() && width.constant() > 0 && width.constant() <= kWidestHead;
  }

  NodeId ungrouped(NodeId id) const {
    while (uses_[id] == 1 && regroupsMatrices(graph_, graph_[id])) id = graph_[id].operands[0];
    return id;
  }

  std::optional<Match> scores(NodeId id, int biases) const {
    const Scaled found = unscaled(id);
    const Node& node = graph_[found.tensor];
    if (uses_[found.tensor] > 1) return std::nullopt;
    if (isBatchedMatmul(found.tensor) && isNarrow(node.operands[0])) return Match{found};
    for (int side = 0; side < 2 && node.op == Op::Add && found.factors.empty() && biases > 0; ++side) {
      if (std::optional<Match> match = scores(node.operands[side], biases - 1)) {
        match->biases.push_back(node.operands[1 - side]);
        return match;
      }
    }
    return std::nullopt;
  }

  const Graph& graph_;
  std::vector<int> uses_;
};

Value scalarOf(Value x) {
  const Node& node = x.node();
  if (node.op == Op::Constant) return constant(*x.graph, {x.dtype(), {}}, node.value);
  return reshape({x.graph, node.operands[0]}, {});
}

// A bias that several heads or samples share is copied once, to lie along the queries as attention reads it.
Value alongQueries(Value bias) {
  if (bias.node().op != Op::Broadcast) return bias;
  const Value shared{bias.graph, bias.node().operands[0]};
  const int last = shared.rank() - 1;
  if (shared.shape()[last] == 1 || shared.shape()[last - 1] == 1) return bias;
  return broadcast(swapLastAxes(make(Op::Pack, {swapLastAxes(shared)})), bias.shape());
}

}  // namespace

Graph recognizeAttention(const Graph& graph) {
  const Matcher matcher(graph);
  std::vector<NodeId> copies(graph.size());
  return rewriteInformed(graph, [&](Graph& out, Node node, NodeId id) {
    for (size_t i = 0; i < node.operands.size(); ++i) copies[graph[id].operands[i]] = node.operands[i];
    const std::optional<Match> match = matcher.at(id);
    if (!match) return out.add(std::move(node));

    const auto stacked = [&](Value x) {
      Shape shape = node.type.shape;
      std::copy(x.shape().end() - 2, x.shape().end(), shape.end() - 2);
      return reshape(x, shape);
    };
    const Value value{&out, node.operands[1]};
    Value scale = number(value, 1);
    const auto absorb = [&](const Scaled& x) {
      for (const auto& [op, factor] : x.factors) scale = elementwise(op, {scale, scalarOf({&out, copies[factor]})});
      return stacked({&out, copies[x.tensor]});
    };
    const Shape scores = absorb(match->product).shape();
    const std::vector<NodeId>& sides = graph[match->product.tensor].operands;
    const Value query = absorb(matcher.unscaled(sides[0]));
    const Value key = transpose(absorb(matcher.unscaled(sides[1])), value.rank() - 2, value.rank() - 1);
    std::optional<Value> bias;
    for (const NodeId term : match->biases) {
      const Value next = stacked(alongQueries({&out, copies[term]}));
      bias = bias ? *bias + next : next;
    }
    const std::vector operands{query, key, value, scale, bias.value_or(broadcast(number(value, 0), scores))};
    return make(Op::Attention, operands, attributesOf(AttentionKind::Softmax)).id;
  });
}

}  // namespace sol::ir
