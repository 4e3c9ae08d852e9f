// Scaled dot-product attention, and the operator that makes its three gradients at once.
#include <cmath>

#include "ir/library/arrays.h"
#include "ir/library/layers.h"
#include "ir/ops/rows.h"

namespace sol::ir {
namespace {

using enum AttentionView::Operand;

Type attended(const Signature& s) {
  Type result{s.dtype(), s.shape(kQuery)};
  const Shape& attributes = s.node.attributes;
  s.require(attributes.empty() || attributes == attributesOf(AttentionKind::Softmax) ||
                attributes == attributesOf(AttentionKind::Causal),
            "wrong attributes");
  s.require(sameLeadingSizes(s.type(kQuery), s.type(kKey)) && sameLeadingSizes(s.type(kQuery), s.type(kValue)),
            "the leading sizes differ");
  const Size& keys = s.shape(kKey)[s.rank() - 2];
  s.require(s.shape(kQuery).back() == s.shape(kKey).back(), "queries and keys differ in width");
  s.require(s.shape(kValue)[s.rank() - 2] == keys, "keys and values differ in number");
  Shape scores = result.shape;
  scores.back() = keys;
  s.require(s.type(kScale).rank() == 0 && s.shape(kBias) == scores, "needs a scalar scale, and a bias for each score");
  s.require(!AttentionView{s.node}.hasFactors() || s.shape(kFactors) == scores, "needs a factor for each weight");
  result.shape.back() = s.shape(kValue).back();
  return result;
}

Type inferAttention(const Signature& s) {
  s.require(s.operands() == kFactors || s.operands() == kFactors + 1, "wrong number of operands");
  return attended(s);
}

Type inferGradients(const Signature& s) {
  Type result = attended(s);
  s.require(result.shape == s.shape(kOutputGradient) && result.shape == s.shape(kQuery),
            "the widths or the output gradient's shape differ");
  Size& length = result.shape[s.rank() - 2];
  length = max(length, s.shape(kKey)[s.rank() - 2]);
  result.shape.insert(result.shape.begin(), 3);
  return result;
}

Value times(Value a, Value b) { return make(Op::Matmul, {a, b}); }

// This and the next take the operands of Op::Attention. The weights are the softmax's, before the dropout factors.
Value attentionWeights(const std::vector<Value>& in, AttentionKind kind) {
  Value scores = times(in[kQuery], swapLastAxes(in[kKey])) * in[kScale] + in[kBias];
  const Axes keys{scores.rank() - 1};
  if (kind == AttentionKind::Softmax) return softmaxOf(scores, keys);
  if (kind == AttentionKind::Causal) {
    const Shape square(scores.shape().end() - 2, scores.shape().end());
    scores = select(lessEqual(iota(*scores.graph, square, 1), iota(*scores.graph, square, 0)), scores, -HUGE_VAL);
  }
  return select(equal(reduce(Op::ReduceMax, scores, keys), -HUGE_VAL), 0, softmaxOf(scores, keys));
}

Value attentionGradient(const std::vector<Value>& in, AttentionKind kind, Value outputGradient, size_t operand) {
  const Value weights = attentionWeights(in, kind);
  const Value factors = in.size() > kFactors ? in[kFactors] : number(weights, 1);
  const Value ofWeights = times(outputGradient, swapLastAxes(in[kValue]));
  const Value kept = ofWeights * factors;
  const Value ofScores = (kept - reduce(Op::ReduceSum, kept * weights, {weights.rank() - 1})) * weights;
  switch (operand) {
    case kQuery: return times(ofScores, in[kKey]) * in[kScale];
    case kKey: return times(swapLastAxes(ofScores), in[kQuery]) * in[kScale];
    case kValue: return times(swapLastAxes(weights * factors), outputGradient);
    case kScale:
      return reshape(reduce(Op::ReduceSum, times(ofScores, in[kKey]) * in[kQuery], axesBetween(0, weights.rank())), {});
    case kBias: return ofScores;
    default: return ofWeights * weights;
  }
}

Value attention(const Node& node, const std::vector<Value>& in) {
  const AttentionView view{node};
  const Value weights = attentionWeights(in, view.kind());
  return make(Op::Matmul, {view.hasFactors() ? weights * in[kFactors] : weights, in[kValue]});
}

Value stackedGradients(const Node& node, const std::vector<Value>& in) {
  const int axis = in[kQuery].rank() - 2;
  std::vector<Value> parts;
  for (const size_t operand : {kQuery, kKey, kValue}) {
    const Value gradient = attentionGradient(in, AttentionView{node}.kind(), in[kOutputGradient], operand);
    parts.push_back(withAxis(padAxis(gradient, axis, 0, node.type.shape[axis + 1], number(gradient, 0)), 0));
  }
  return concat(parts, 0);
}

Value ofAttention(const Pullback& p, size_t operand) {
  const Value x = p.in[operand];
  const bool stacks = operand <= kValue && p.result.shape() == p.in[kQuery].shape() && x.rank() < kMaxRank;
  if (!stacks) return attentionGradient(p.in, AttentionView{p.node}.kind(), p.gradient, operand);
  std::vector<Value> operands = p.in;
  operands.resize(kOutputGradient, broadcast(number(x, 1), p.in[kBias].shape()));
  operands.push_back(p.gradient);
  const Value padded = take(make(Op::AttentionGradient, operands, p.node.attributes), 0, static_cast<int64_t>(operand));
  return slice(padded, x.rank() - 2, 0, x.shape()[x.rank() - 2]);
}

Size keysOf(const Graph& graph, const Node& node) {
  const Type& key = graph[node.operands[kKey]].type;
  return key.shape[key.rank() - 2];
}

// The forward pass has two matmuls. The backward pass has five, for its three stacked gradients.
Size attentionCost(const Graph& graph, const Node& node) { return keysOf(graph, node) * 4; }
Size gradientsCost(const Graph& graph, const Node& node) { return keysOf(graph, node) * 10 / 3; }

// With [batch, head, token, width], head and width stay side by side, so that merging the heads copies nothing.
Axes attentionLayout(const Graph& /*graph*/, const Node& node, bool channelsLast) {
  const int rank = node.type.rank();
  if (rank == 4) return channelsLast ? Axes{0, 2, 1, 3} : Axes{1, 3, 0, 2};
  return withAxisAt(rank, rank - 1, channelsLast ? rank - 1 : rank - 2);
}

// Training is always channels-first.
Axes gradientsLayout(const Graph& /*graph*/, const Node& node, bool /*channelsLast*/) {
  const int rank = node.type.rank();
  return rank == 5 ? Axes{0, 2, 4, 1, 3} : withAxisAt(rank, rank - 1, rank - 2);
}

constexpr auto kRows = std::to_array<OpInfo>({
    {Op::Attention, "attention", Family::Contraction, -1, Float, Always, inferAttention, ofAttention, attention,
     attentionCost, LayoutRule::Device, attentionLayout},
    {Op::AttentionGradient, "attention_gradient", Family::Contraction, kOutputGradient + 1, Float, Always,
     inferGradients, nullptr, stackedGradients, gradientsCost, LayoutRule::Device, gradientsLayout},
});

}  // namespace

std::span<const OpInfo> attentionRows() { return kRows; }

}  // namespace sol::ir
