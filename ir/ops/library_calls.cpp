// Calls of the framework's own kernels. The gradient of each is a library call too, in the same dtype.
#include <sol/plan.h>

#include "ir/library/calls.h"
#include "ir/library/layers.h"
#include "ir/ops/rows.h"

namespace sol::ir {
namespace {

std::vector<Type> inferMatmul(const Signature& s) {
  s.requireAttributes(1);
  s.require(s.operands() == 2 || s.operands() == 3, "wrong number of operands");
  s.require(s.rank() <= 3 && sameLeadingSizes(s.type(0), s.type(1)), "needs matrices, or equal stacks of them");
  s.require(s.shape(0).back() == s.shape(1)[s.rank() - 2], "the inner sizes differ");
  Type result{s.dtype(), s.shape(0)};
  result.shape.back() = s.shape(1).back();
  const bool widens = s.node.attributes[0] != 0;
  s.require(s.operands() == 2 || (s.rank() == 2 && s.shape(2) == Shape{result.shape.back()}), "the bias does not fit");
  s.require(!widens || (s.operands() == 2 && s.rank() == 2 && isHalf(result.dtype)), "it cannot widen its result");
  if (widens) result.dtype = DType::F32;
  return {result};
}

std::vector<Type> inferConv(const Signature& s) {
  s.require(s.rank() > 3 && s.type(1).rank() == s.rank(), "needs at least two spatial dimensions");
  s.requireAttributes(4 * (s.rank() - 2) + 2);
  const LibraryConvView conv{s.node};
  const Shape& weights = s.shape(1);
  Type result{s.dtype(), s.shape(0)};
  const Size inputs = conv.isTransposed() ? weights[0] : weights[1] * conv.groups();
  s.require(conv.groups().constant() > 0 && inputs == result.shape[1], "the weights expect another number of channels");
  result.shape[1] = conv.isTransposed() ? weights[1] * conv.groups() : weights[0];
  for (size_t i = 0; i < conv.rank(); ++i) {
    s.require(conv.stride(i).constant() > 0, "strides must be positive");
    Size& size = result.shape[i + 2];
    const Size lost = (weights[i + 2] - 1) * conv.dilation(i) - conv.padding(i) * 2;
    size = conv.isTransposed() ? (size - 1) * conv.stride(i) + lost + conv.outputPadding(i) + 1
                               : (size - lost - 1) / conv.stride(i) + 1;
  }
  return {result};
}

std::vector<Type> inferConvGradient(const Signature& s) {
  s.require(s.type(2) == inferConv(s).front(), "the output gradient has another type than the output");
  return {s.type(0), s.type(1)};
}

// For a call whose first `count` operands are attention's.
std::vector<Type> resultsOfAttention(const Signature& s, int count) {
  s.requireAttributes(SOL_ATTENTION_ATTRIBUTES);
  s.require(count == 3 || count == 4, "wrong number of operands");
  for (int i = 0; i < count; ++i)
    s.require(s.type(i).rank() == 4 && s.type(i).dtype == s.type(0).dtype, "needs four dimensions, and one dtype");
  Type output = s.type(0);
  output.shape.back() = s.shape(2).back();
  return {output, {widened(output.dtype), {s.shape(0)[0], s.shape(0)[1], s.node.attributes[SOL_ATTENTION_QUERIES]}}};
}

std::vector<Type> inferAttention(const Signature& s) { return resultsOfAttention(s, s.operands()); }

std::vector<Type> inferAttentionGradient(const Signature& s) {
  const int count = s.operands() - 3;
  const std::vector<Type> results = resultsOfAttention(s, count);
  s.require(s.type(count) == results[0] && s.type(count + 1) == results[1] && s.type(count + 2) == results[0],
            "needs attention's results, and the gradient of the first");
  return mapped(axesBetween(0, count), [&](int i) { return s.type(i); });
}

Value roundedGradient(const Pullback& p) { return storedAs(p.gradient, p.in[0].dtype()); }
Value asGradient(Value x) { return storedAs(x, widened(x.dtype())); }

Value ofMatmul(const Pullback& p, size_t operand) {
  const Value g = roundedGradient(p);
  if (operand == 0) return asGradient(libraryMatmul(g, swapLastAxes(p.in[1])));
  if (operand == 2) return reshape(sumOver(asGradient(g), {0}), p.in[2].shape());
  // The gradient of weights that were transposed then needs no copy to be transposed back.
  if (p.in[1].node().op == Op::Permute) return swapLastAxes(asGradient(libraryMatmul(swapLastAxes(g), p.in[0])));
  return asGradient(libraryMatmul(swapLastAxes(p.in[0]), g));
}

Value ofConv(const Pullback& p, size_t operand) {
  const Value both = make(Op::LibraryConvGradient, {p.in[0], p.in[1], roundedGradient(p)}, p.node.attributes);
  return asGradient(resultsOf(both)[operand]);
}

Value ofAttention(const Pullback& p, size_t operand) {
  std::vector<Value> operands = p.in;
  std::ranges::copy(resultsOf(p.result), std::back_inserter(operands));
  operands.push_back(roundedGradient(p));
  return asGradient(resultsOf(make(Op::LibraryAttentionGradient, operands, p.node.attributes))[operand]);
}

// The costs count for each element of the first result.
Size matmulCost(const Graph& graph, const Node& node) { return graph[node.operands[0]].type.shape.back() * 2; }

Size convCost(const Graph& graph, const Node& node) {
  return product(std::span(graph[node.operands[1]].type.shape).subspan(1)) * 2;
}

Size attentionCost(const Graph& graph, const Node& node) { return graph[node.operands[1]].type.shape[2] * 4; }

constexpr OpInfo call(Op op, std::string_view name, int operands, decltype(OpInfo::inferTuple) infer,
                      decltype(OpInfo::cost) cost, decltype(OpInfo::gradient) gradient = nullptr) {
  return {.op = op,
          .name = name,
          .family = Family::Library,
          .operands = operands,
          .domain = Float,
          .precision = Exempt,
          .gradient = gradient,
          .cost = cost,
          .takesHalves = true,
          .inferTuple = infer};
}

constexpr auto kRows = std::to_array<OpInfo>({
    call(Op::LibraryMatmul, "library_matmul", -1, inferMatmul, matmulCost, ofMatmul),
    call(Op::LibraryConv, "library_conv", 2, inferConv, convCost, ofConv),
    call(Op::LibraryConvGradient, "library_conv_gradient", 3, inferConvGradient, convCost),
    call(Op::LibraryAttention, "library_attention", -1, inferAttention, attentionCost, ofAttention),
    call(Op::LibraryAttentionGradient, "library_attention_gradient", -1, inferAttentionGradient, attentionCost),
});

}  // namespace

std::span<const OpInfo> libraryRows() { return kRows; }

}  // namespace sol::ir
