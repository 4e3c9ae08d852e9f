// The gradients of products, convolutions, pools, softmax, normalisation and attention.
#include "ir/library/layers.h"
#include <algorithm>
#include <utility>
#include "ir/verifier.h"

#include "ir/gradients/rules.h"
#include "ir/library/arrays.h"
#include "ir/library/functions.h"
#include "sdk/error.h"

namespace sol::ir {
namespace {

Value turned(Value x) { return transpose(x, x.rank() - 2, x.rank() - 1); }

Shape imageOf(Value x) { return {x.shape().begin() + 2, x.shape().end()}; }

Value ofMatmul(const Pullback& p, size_t operand) {
  if (operand == 0) return make(Op::Matmul, {p.cotangent, turned(p.in[1])});
  const auto matrix = [&](Value x) {
    return p.in[1].rank() > 2 ? x : reshape(x, {product(std::span(x.shape()).first(x.rank() - 1)), x.shape().back()});
  };
  const Value x = matrix(p.in[0]);
  const Value g = matrix(p.cotangent);
  // The gradient of weights that were transposed then needs no copy to be transposed back.
  const bool transposed = p.in[1].rank() == 2 && p.in[1].node().op == Op::Permute;
  return transposed ? turned(make(Op::Matmul, {turned(g), x})) : make(Op::Matmul, {turned(x), g});
}

Value ofConv(const Pullback& p, size_t operand) {
  const Window window = windowOf(*p.result.graph, p.node);
  const int64_t groups = p.node.attributes.back().constant();
  if (operand == 0) return transposedConvolution(p.cotangent, p.in[1], window, groups, imageOf(p.in[0]));
  // Few weights leave little else to divide among processors, so each image then gets a sum of its own. Those take less
  // memory than the cotangent does.
  Shape shape = p.in[1].shape();
  const bool few = product(std::span(shape).subspan(1)).nominal() <= product(imageOf(p.cotangent)).nominal();
  const Size parts = few && groups == 1 ? p.result.shape()[0] : 1;
  const Value sums = make(Op::ConvGradient, {p.in[0], p.cotangent}, attributesOf(window, {parts, groups}), shape);
  if (parts == 1) return sums;
  shape.insert(shape.begin(), parts);
  return withoutAxes(sumOver(reshape(sums, shape), {0}), {0});
}

Value ofPoolSum(const Pullback& p) {
  const Window window = windowOf(*p.result.graph, p.node);
  Shape shape = p.cotangent.shape();
  if (!shape[1].isConstant() || shape[1] == 0) shape[0] = shape[0] * std::exchange(shape[1], 1);
  Shape filters{shape[1], 1};
  filters.insert(filters.end(), window.extents.begin(), window.extents.end());
  const Value ones = broadcast(number(p.cotangent, 1), filters);
  return reshape(
      transposedConvolution(reshape(p.cotangent, shape), ones, window, shape[1].constant(), imageOf(p.in[0])),
      p.in[0].shape());
}

// All goes to the first of equal maxima.
Value ofPoolMax(const Pullback& p) {
  Graph& graph = *p.result.graph;
  const Window window = windowOf(graph, p.node);
  const Shape& shape = p.result.shape();
  const Value place = make(Op::PoolPlace, {p.in[0]}, p.node.attributes, shape);
  const auto count = [&](const Size& size) { return cast(extent(graph, size), DType::I32); };
  std::vector at{iota(graph, shape, 0), iota(graph, shape, 1)};
  for (size_t i = 0; i < window.extents.size(); ++i) {
    const Value tap =
        binary(Op::Rem, place / count(product(std::span(window.extents).subspan(i + 1))), count(window.extents[i]));
    const Value start = iota(graph, shape, static_cast<int>(i) + 2) * extent(graph, window.strides[i]);
    at.push_back(start + cast(tap * count(window.dilations[i]) - count(window.padding[i]), DType::I64));
  }
  return scatter(Op::ScatterSum, zerosLike(p.in[0]), select(less(place, 0), 0, p.cotangent), at);
}

Value inverseDeviation(Value x, Value epsilon, const Axes& axes) {
  return momentsOf(x, axes).inverseDeviation(epsilon);
}

// A factor that is the same all along `axes`, as batch norm's weight is, comes out of the sums. They are then the
// gradients of the weight and the bias, which are needed anyway.
std::pair<Value, Value> withoutCommonFactor(Value g, const Axes& axes) {
  if (g.node().op == Op::Mul) {
    const Node& factor = (*g.graph)[g.node().operands[1]];
    const Value source{g.graph, factor.op == Op::Broadcast ? factor.operands[0] : g.id};
    if (factor.op == Op::Broadcast && product(pick(source.shape(), axes)) == 1)
      return {{g.graph, g.node().operands[0]}, source};
  }
  return {g, number(g, 1)};
}

Value ofNormalize(const Pullback& p, size_t operand) {
  const Axes axes = axesOf(p.node.attributes);
  const auto [g, factor] = withoutCommonFactor(p.cotangent, axes);
  const Value inverse = inverseDeviation(p.in[0], p.in[1], axes);
  const Value alongResult = sumOver(g * p.result, axes);
  if (operand == 1) {
    return reshape(sumOver(alongResult * factor * inverse * inverse * -0.5, axesBetween(0, g.rank())), {});
  }
  const Value count = cast(broadcast(extent(*g.graph, product(pick(g.shape(), axes))), inverse.shape()), g.dtype());
  return (g - sumOver(g, axes) / count - p.result * (alongResult / count)) * (inverse * factor);
}

Value ofAttention(const Pullback& p, size_t operand) {
  const Value x = p.in[operand];
  if (operand > 2 || p.result.shape() != p.in[0].shape() || x.rank() == kMaxRank) {
    return attentionGradient(p.in, attentionKind(p.node), p.cotangent, operand);
  }
  std::vector<Value> operands = p.in;
  operands.resize(6, broadcast(number(x, 1), p.in[4].shape()));
  operands.push_back(p.cotangent);
  const Value padded = take(make(Op::AttentionGradient, operands, p.node.attributes), 0, static_cast<int64_t>(operand));
  return slice(padded, x.rank() - 2, 0, x.shape()[x.rank() - 2]);
}

}  // namespace

Value normalizeInSteps(Value x, Value epsilon, const Axes& axes) {
  return (x - momentsOf(x, axes).mean) * inverseDeviation(x, epsilon, axes);
}

Value layerGradient(const Pullback& p, size_t operand) {
  switch (p.node.op) {
    case Op::Matmul: return ofMatmul(p, operand);
    case Op::Conv: return ofConv(p, operand);
    case Op::PoolSum: return ofPoolSum(p);
    case Op::PoolMax: return ofPoolMax(p);
    case Op::Softmax: return (p.cotangent - sumOver(p.cotangent * p.result, axesOf(p.node.attributes))) * p.result;
    case Op::Normalize: return ofNormalize(p, operand);
    case Op::Attention: return ofAttention(p, operand);
    default: fail(SOL_INTERNAL, "{}: it has no rule among those for layers", infoOf(p.node.op).name);
  }
}

}  // namespace sol::ir
