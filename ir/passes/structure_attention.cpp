// The bounds are computed from the mask itself, once for all the heads and layers that share it. So one rule covers
// causal masks, sliding windows, padding, packed documents and the empty part of a static cache, whatever code made
// them.
#include <cmath>

#include "ir/library/functions.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

using enum AttentionView::Operand;

// With fewer keys, there is less to skip than it costs to find the bounds.
constexpr int64_t kFewestKeys = 128;
// A head with more queries has enough of them to divide among threads.
constexpr int64_t kMostQueriesInParts = 16;
constexpr int64_t kWidestInParts = 512;

bool isMinusInfinity(const Node& node) { return node.op == Op::Constant && node.value.real == -HUGE_VAL; }

// The bias before it is broadcast, if it looks like a mask: it selects -inf, or all heads have the same.
std::optional<Value> maskOf(Value bias) {
  Graph& graph = *bias.graph;
  const int rank = bias.rank();
  const Value own = bias.node().op == Op::Broadcast ? Value{&graph, bias.node().operands[0]} : bias;
  NodeId source = own.id;
  while (graph[source].family() == Family::View) source = graph[source].operands[0];
  const Node& node = graph[source];
  const bool selects =
      node.op == Op::Select && (isMinusInfinity(graph[node.operands[1]]) || isMinusInfinity(graph[node.operands[2]]));
  const bool isShared = rank > 2 && own.shape()[rank - 3] != bias.shape()[rank - 3];
  const bool varies = node.op != Op::Constant && own.shape().back() == bias.shape().back();
  return varies && (selects || isShared) ? std::optional(own) : std::nullopt;
}

void addBounds(Graph& graph, Node& node) {
  const AttentionView view{node};
  const Value bias{&graph, node.operands[kBias]};
  const std::optional<Value> mask = maskOf(bias);
  if (view.hasBounds() || !mask || provablyLess(bias.shape().back(), kFewestKeys)) return;
  const int last = bias.rank() - 1;
  const Value keys = cast(extent(graph, bias.shape().back()), DType::I32);
  const Value key = cast(iota(graph, mask->shape(), last), DType::I32);
  const Value hidden = equal(*mask, -HUGE_VAL);
  Value first = reduce(Op::ReduceMin, select(hidden, keys, key), {last});
  Value end = reduce(Op::ReduceMax, select(hidden, 0, key + 1), {last});
  if (view.kind() == AttentionKind::Softmax) {  // A query that sees nothing gets its NaN from the keys.
    first = select(equal(end, 0), 0, first);
    end = select(equal(end, 0), keys, end);
  }
  if (!view.hasFactors()) node.operands.push_back(broadcast(number(bias, 1), bias.shape()).id);
  Shape each = bias.shape();
  each.back() = 1;
  for (const Value bound : {first, end}) node.operands.push_back(broadcast(bound, each).id);
}

// Whether each head has one query, and the heads along the last leading dimension have the same keys and values.
bool decodesInGroups(const Graph& graph, const Node& node) {
  const AttentionView view{node};
  const int heads = node.type.rank() - 3;
  if (node.op != Op::Attention || heads < 0 || view.hasFactors() || view.kind() == AttentionKind::Causal) return false;
  const auto isShared = [&](NodeId id) {
    return graph[id].op == Op::Broadcast && graph[graph[id].operands[0]].type.shape[heads] == 1;
  };
  return node.type.shape[heads + 1] == 1 && node.type.shape[heads] != 1 && isShared(node.operands[kKey]) &&
         isShared(node.operands[kValue]);
}

// With a few queries, threads divide the keys (Dao et al., "Flash-Decoding", 2023).
Value attend(const std::vector<Value>& operands, const Node& node, const DeviceTraits& device) {
  const AttentionKind kind = AttentionView{node}.kind();
  const Shape& scores = operands[kBias].shape();
  const int parts = static_cast<int>(scores.size()) - 1;
  const auto isNarrow = [](Value x) {
    return x.shape().back().isConstant() && provablyLess(x.shape().back(), kWidestInParts + 1);
  };
  const bool pays =
      provablyLess(scores[parts - 1], kMostQueriesInParts + 1) && isNarrow(operands[kKey]) &&
      isNarrow(operands[kValue]) &&
      provablyLess(0, product(operands[kKey].shape()) * product(operands[kValue].shape()) * scores[parts - 1]) &&
      !provablyLess(scores[parts], AttentionView::kKeysOfPart + 1);
  if (!pays || kind == AttentionKind::Causal || !device.composites.contains(Op::PartialAttention))
    return make(Op::Attention, operands, node.attributes);
  const std::vector<Value> results = resultsOf(make(Op::PartialAttention, operands));
  const Value highest = reduce(Op::ReduceMax, results[1], {parts});
  const Value seesNone = equal(highest, -HUGE_VAL);
  const Value weights = exp(results[1] - select(seesNone, 0, highest));
  Value norm = 1 / reduce(Op::ReduceSum, weights * results[2], {parts});
  if (kind == AttentionKind::Plain) norm = select(seesNone, 0, norm);
  return take(reduce(Op::ReduceSum, results[0] * (weights * norm), {parts}), parts, 0);
}

}  // namespace

Graph structureAttention(const Graph& graph, const DeviceTraits& device) {
  return rewrite(graph, [&](Graph& out, Node node) {
    if (!isAttention(node) || !device.composites.contains(node.op)) return out.add(std::move(node));
    const bool inGroups = decodesInGroups(out, node);
    if (device.boundsAttention) addBounds(out, node);
    if (node.op != Op::Attention) return out.add(std::move(node));
    std::vector<Value> operands = mapped(node.operands, [&](NodeId id) { return Value{&out, id}; });
    if (!inGroups) return attend(operands, node, device).id;
    const int heads = node.type.rank() - 3;
    for (size_t i = 0; Value& x : operands) {
      x = i == kKey || i == kValue ? slice(x, heads, 0, 1) : x.rank() == 0 ? x : transpose(x, heads, heads + 1);
      ++i;
    }
    return transpose(attend(operands, node, device), heads, heads + 1).id;
  });
}

}  // namespace sol::ir
