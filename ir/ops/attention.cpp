// Scaled dot-product attention, the pair of operators that trains it without a matrix of scores, and its
// form for a few queries and many keys.
#include <cmath>

#include "ir/library/arrays.h"
#include "ir/library/functions.h"
#include "ir/library/layers.h"
#include "ir/ops/rows.h"

namespace sol::ir {
namespace {

using enum AttentionView::Operand;

// The type of what there is one of for each query.
Type perQuery(const Signature& s, DType dtype) {
  Type type{dtype, s.shape(kQuery)};
  type.shape.back() = 1;
  return type;
}

Type inferAttention(const Signature& s) {
  const AttentionView view{s.node};
  const size_t count = s.node.operands.size();
  const bool lacksFactors = count == kFactors && s.node.op != Op::AttentionBackward;
  s.require(lacksFactors || count == view.unbounded() || count == view.unbounded() + 2, "wrong number of operands");
  Type result = s.type(kQuery);
  for (size_t i = 0; i < std::min(count, view.unbounded()); ++i)
    s.require(s.type(i).dtype == result.dtype, "an operand has the wrong dtype");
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
  s.require(!view.hasFactors() || s.shape(kFactors) == scores, "needs a factor for each weight");
  for (size_t i = view.unbounded(); i < count; ++i)
    s.require(s.type(i) == perQuery(s, DType::I32), "needs key bounds of i32 for each query");
  result.shape.back() = s.shape(kValue).back();
  return result;
}

std::vector<Type> inferForward(const Signature& s) {
  const Type output = inferAttention(s);
  return {output, perQuery(s, output.dtype), perQuery(s, output.dtype)};
}

std::vector<Type> inferBackward(const Signature& s) {
  const Type output = inferAttention(s);
  s.require(s.type(kOutputGradient) == output, "the output gradient has another shape than the output");
  for (const size_t operand : {kPeak, kNorm, kDelta})
    s.require(s.type(operand) == perQuery(s, output.dtype), "needs its statistics for each query");
  return {s.type(kQuery), s.type(kKey), s.type(kValue)};
}

Size partsOf(const Size& keys) { return ceilDiv(keys, AttentionView::kKeysOfPart); }

std::vector<Type> inferPartial(const Signature& s) {
  s.requireAttributes(0);
  Type sums = inferAttention(s);
  sums.shape.insert(sums.shape.end() - 1, partsOf(s.shape(kBias).back()));
  Type statistic = sums;
  statistic.shape.back() = 1;
  return {sums, statistic, statistic};
}

Value times(Value a, Value b) { return make(Op::Matmul, {a, b}); }

// This and the next few take the operands of one of the attention operators.
Value maskedScores(const std::vector<Value>& in, AttentionKind kind) {
  const Value scores = times(in[kQuery], swapLastAxes(in[kKey])) * in[kScale] + in[kBias];
  if (kind != AttentionKind::Causal) return scores;
  const Shape square(scores.shape().end() - 2, scores.shape().end());
  return select(lessEqual(iota(*scores.graph, square, 1), iota(*scores.graph, square, 0)), scores, -HUGE_VAL);
}

// The weights are the softmax's, before the dropout factors.
Value attentionWeights(const std::vector<Value>& in, AttentionKind kind) {
  const Value scores = maskedScores(in, kind);
  const Axes keys{scores.rank() - 1};
  if (kind == AttentionKind::Softmax) return softmaxOf(scores, keys);
  return select(equal(reduce(Op::ReduceMax, scores, keys), -HUGE_VAL), 0, softmaxOf(scores, keys));
}

// Without `delta`, it sums the weights times their gradients itself.
Value gradientOf(size_t operand, const std::vector<Value>& in, Value weights, Value outputGradient,
                 std::optional<Value> delta = std::nullopt) {
  const Value factors = in.size() > kFactors ? in[kFactors] : number(weights, 1);
  const Value ofWeights = times(outputGradient, swapLastAxes(in[kValue]));
  const Value kept = ofWeights * factors;
  const Value ofScores =
      (kept - (delta ? *delta : reduce(Op::ReduceSum, kept * weights, {weights.rank() - 1}))) * weights;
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

// Unless its kind is Softmax, a query that sees no key has 0 for both statistics, which makes all its weights 0.
std::vector<Value> forward(const Node& node, const std::vector<Value>& in) {
  const AttentionKind kind = AttentionView{node}.kind();
  const Value scores = maskedScores(in, kind);
  const Axes keys{scores.rank() - 1};
  const Value highest = reduce(Op::ReduceMax, scores, keys);
  const Value seesNone = equal(highest, -HUGE_VAL);
  const Value peak = kind == AttentionKind::Softmax ? highest : select(seesNone, 0, highest);
  return {attention(node, in), peak, select(seesNone, 0, 1 / reduce(Op::ReduceSum, exp(scores - peak), keys))};
}

std::vector<Value> backward(const Node& node, const std::vector<Value>& in) {
  const Value weights = exp(maskedScores(in, AttentionView{node}.kind()) - in[kPeak]) * in[kNorm];
  return mapped(std::array{kQuery, kKey, kValue},
                [&](size_t operand) { return gradientOf(operand, in, weights, in[kOutputGradient], in[kDelta]); });
}

// A part whose scores are all -inf has that as its highest, and sums of 0.
std::vector<Value> partial(const Node& node, const std::vector<Value>& in) {
  const int last = in[kQuery].rank() - 1;
  const auto inParts = [](Value x, int axis, double filling) {
    Shape shape = x.shape();
    const Size parts = partsOf(shape[axis]);
    shape[axis] = AttentionView::kKeysOfPart;
    shape.insert(shape.begin() + axis, parts);
    return reshape(padAxis(x, axis, 0, parts * AttentionView::kKeysOfPart, number(x, filling)), shape);
  };
  const Value scores = inParts(maskedScores(in, AttentionKind::Plain), last, -HUGE_VAL);
  const Value peaks = reduce(Op::ReduceMax, scores, {last + 1});
  const Value weights = exp(scores - select(equal(peaks, -HUGE_VAL), 0, peaks));
  const Value kept = AttentionView{node}.hasFactors() ? weights * inParts(in[kFactors], last, 0) : weights;
  const Value sums = times(transpose(kept, last - 1, last), inParts(in[kValue], last - 1, 0));
  return {transpose(sums, last - 1, last), peaks, reduce(Op::ReduceSum, weights, {last + 1})};
}

Value ofAttention(const Pullback& p, size_t operand) {
  return gradientOf(operand, p.in, attentionWeights(p.in, AttentionView{p.node}.kind()), p.gradient);
}

Value ofForward(const Pullback& p, size_t operand) {
  if (operand > kValue) return ofAttention(p, operand);
  const std::vector<Value> results = resultsOf(p.result);
  const Value delta = sumOver(p.gradient * results[0], {p.gradient.rank() - 1});
  std::vector<Value> operands = p.in;
  if (!AttentionView{p.node}.hasFactors()) operands.push_back(broadcast(number(delta, 1), p.in[kBias].shape()));
  operands.insert(operands.begin() + kOutputGradient, {p.gradient, results[1], results[2], delta});
  return resultsOf(make(Op::AttentionBackward, operands, p.node.attributes))[operand];
}

Size keysOf(const Graph& graph, const Node& node) {
  const Type& key = graph[node.operands[kKey]].type;
  return key.shape[key.rank() - 2];
}

// For each element of the first result. The forward pass has two matmuls, and the backward pass five.
Size attentionCost(const Graph& graph, const Node& node) { return keysOf(graph, node) * 4; }
Size backwardCost(const Graph& graph, const Node& node) { return keysOf(graph, node) * 10; }

Size partialCost(const Graph& graph, const Node& node) {
  return min(keysOf(graph, node), AttentionView::kKeysOfPart) * 4;
}

// With [batch, head, token, width], head and width stay side by side, so that merging the heads copies nothing.
Axes attentionLayout(const Graph& graph, const Node& node, bool channelsLast) {
  const int rank = graph[node.operands[kQuery]].type.rank();
  if (rank == 4) return channelsLast ? Axes{0, 2, 1, 3} : Axes{1, 3, 0, 2};
  return withAxisAt(rank, rank - 1, channelsLast ? rank - 1 : rank - 2);
}

constexpr auto kRows = std::to_array<OpInfo>({
    {Op::Attention, "attention", Family::Contraction, -1, Float, Always, inferAttention, ofAttention, attention,
     attentionCost, LayoutRule::Device, attentionLayout},
    {.op = Op::AttentionForward,
     .name = "attention_forward",
     .family = Family::Contraction,
     .operands = -1,
     .domain = Float,
     .precision = Exempt,
     .gradient = ofForward,
     .cost = attentionCost,
     .layout = LayoutRule::Device,
     .channelLayout = attentionLayout,
     .inferTuple = inferForward,
     .decomposeTuple = forward},
    {.op = Op::AttentionBackward,
     .name = "attention_gradient",
     .family = Family::Contraction,
     .operands = -1,
     .domain = Float,
     .precision = Always,
     .cost = backwardCost,
     .layout = LayoutRule::Device,
     .channelLayout = attentionLayout,
     .inferTuple = inferBackward,
     .decomposeTuple = backward},
    {.op = Op::PartialAttention,
     .name = "partial_attention",
     .family = Family::Contraction,
     .operands = -1,
     .domain = Float,
     .precision = Exempt,
     .cost = partialCost,
     .layout = LayoutRule::RowMajor,
     .inferTuple = inferPartial,
     .decomposeTuple = partial},
});

}  // namespace

std::span<const OpInfo> attentionRows() { return kRows; }

}  // namespace sol::ir
