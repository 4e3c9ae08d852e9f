// A new composite is a name in op.h, a row in op.cpp and a definition here.
#include "ir/composites.h"

#include <cmath>
#include <numbers>

#include "ir/library/arrays.h"
#include "ir/library/functions.h"
#include "ir/library/layers.h"
#include "sdk/error.h"

namespace sol::ir {
namespace {

Value onePlusExpOfMinus(Value x) { return make(Op::Exp, {make(Op::Neg, {x})}) + 1; }

// Adding a number whose last digit counts ones rounds off the fraction.
Value roundToEven(Value x) {
  const double whole = x.dtype() == DType::F64 ? 0x1p52 : 0x1p23;
  return select(less(abs(x), whole), copySign(abs(x) + whole - whole, x), x);
}

// In this and the next, the rounding error of `u` is in both terms of a quotient, and cancels.
Value expMinusOne(Value x) {
  const Value u = exp(x);
  return select(equal(u, 1), x, select(less(abs(x), 1), (u - 1) * (x / log(u)), u - 1));
}

Value logOfOnePlus(Value x) {
  const Value u = x + 1;
  return select(equal(u, 1) | equal(u, HUGE_VAL), x, log(u) * (x / (u - 1)));
}

// In double precision, because the exponent magnifies the error of the logarithm.
Value power(Value x, Value y) {
  Value magnitude = cast(exp(cast(y, DType::F64) * log(cast(abs(x), DType::F64))), x.dtype());
  const Value whole = equal(floor(y), y);
  if (x.dtype() == DType::F64) {  // Which has no spare digits to make 2^3 exactly 8.
    const Value product = repeatedProduct(abs(x), cast(abs(y), DType::I32), 11);
    const Value usable = whole & lessEqual(abs(y), 1024) & ~(less(y, 0) & isInfinite(product));
    magnitude = select(usable, select(less(y, 0), 1 / product, product), magnitude);
  }
  const Value odd = whole & ~equal(floor(y * 0.5), y * 0.5);
  const Value real = select(less(x, 0) & ~whole & ~isInfinite(x), NAN, select(signBit(x) & odd, -magnitude, magnitude));
  return select(equal(y, 0) | equal(x, 1) | (equal(x, -1) & isInfinite(y)), 1, real);
}

Value angle(Value y, Value x) {
  const Value slope = select(equal(abs(y), abs(x)), cast(~equal(y, 0), y.dtype()), abs(y / x));
  const Value acute = make(Op::Atan, {slope});
  return copySign(select(signBit(x), std::numbers::pi - acute, acute), y);
}

Value normalize(Value x, Value epsilon, const Axes& axes) {
  const Moments moments = momentsOf(x, axes);
  return (x - moments.mean) * moments.inverseDeviation(epsilon);
}

Value attention(const Node& node, const std::vector<Value>& in) {
  const Value weights = attentionWeights(in, attentionKind(node));
  return make(Op::Matmul, {in.size() > 5 ? weights * in[5] : weights, in[2]});
}

Value stackedGradients(const Node& node, const std::vector<Value>& in) {
  const int axis = in[0].rank() - 2;
  std::vector<Value> parts;
  for (size_t i = 0; i < 3; ++i) {
    const Value gradient = attentionGradient(in, attentionKind(node), in.back(), i);
    parts.push_back(withAxis(padAxis(gradient, axis, 0, node.type.shape[axis + 1], number(gradient, 0)), 0));
  }
  return concat(parts, 0);
}

Value expand(const Node& node, const std::vector<Value>& in) {
  const Value x = in.front();
  switch (node.op) {
    case Op::Relu: return elementwise(Op::Max, {x, number(x, 0)});
    case Op::Clamp: return make(Op::Min, {make(Op::Max, {x, in[1]}), in[2]});
    case Op::Sigmoid: return elementwise(Op::Div, {number(x, 1), onePlusExpOfMinus(x)});
    case Op::Silu: return x / onePlusExpOfMinus(x);
    case Op::Gelu: return make(Op::Mul, {x * 0.5, make(Op::Erfc, {x * -std::sqrt(0.5)})});
    case Op::GeluTanh: {
      const Value inner = (x + x * x * x * 0.044715) * std::sqrt(2 / std::numbers::pi);
      return make(Op::Mul, {x * 0.5, make(Op::Tanh, {inner}) + 1});
    }
    case Op::Trunc: return select(less(x, 0), -floor(-x), floor(x));
    case Op::Round: return roundToEven(x);
    case Op::Expm1: return expMinusOne(x);
    case Op::Log1p: return logOfOnePlus(x);
    case Op::Pow: return power(x, in[1]);
    case Op::Atan2: return angle(x, in[1]);
    case Op::Surrogate:
    case Op::Pack: return x;
    case Op::Softmax: return softmaxOf(x, axesOf(node.attributes));
    case Op::Normalize: return normalize(x, in[1], axesOf(node.attributes));
    case Op::Attention: return attention(node, in);
    case Op::AttentionGradient: return stackedGradients(node, in);
    default: fail(SOL_INTERNAL, "{}: not a composite", infoOf(node.op).name);
  }
}

}  // namespace

NodeId expandComposite(Graph& graph, const Node& node) {
  std::vector<Value> operands;
  operands.reserve(node.operands.size());
  for (const NodeId id : node.operands) operands.push_back({&graph, id});
  return expand(node, operands).id;
}

}  // namespace sol::ir
