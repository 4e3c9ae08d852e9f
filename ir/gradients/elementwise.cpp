#include <numbers>

#include <cmath>
#include "ir/gradients/rules.h"
#include "ir/library/functions.h"
#include "sdk/error.h"

namespace sol::ir {
namespace {

Value bell(Value x) { return exp(-(x * x)) * (2 * std::numbers::inv_sqrtpi); }

Value geluSlope(Value x) {
  const Value scaled = x * std::sqrt(0.5);
  return (make(Op::Erf, {scaled}) + 1 + scaled * bell(scaled)) * 0.5;
}

Value geluTanhSlope(Value x) {
  const double factor = std::sqrt(2 / std::numbers::pi);
  const Value t = tanh((x + x * x * x * 0.044715) * factor);
  return (t + 1 + x * (1 - t * t) * (x * x * (3 * 0.044715 * factor) + factor)) * 0.5;
}

// A tie gives half to each.
Value ofExtreme(const Pullback& p, size_t operand) {
  const Value own = p.in[operand];
  const Value other = p.in[1 - operand];
  const Value loses = p.node.op == Op::Max ? less(own, other) : less(other, own);
  return select(loses, 0, select(equal(own, other), p.cotangent * 0.5, p.cotangent));
}

Value ofClamp(const Pullback& p, size_t operand) {
  const Value x = p.in[0];
  const Value low = p.in[1];
  const Value high = p.in[2];
  const Value chosen = operand == 0   ? lessEqual(low, x) & lessEqual(x, high)
                       : operand == 1 ? less(x, low) & lessEqual(low, high)
                                      : less(high, x) | less(high, low);
  return select(chosen, p.cotangent, 0);
}

Value ofPower(const Pullback& p, size_t operand) {
  const Value x = p.in[0];
  const Value y = p.in[1];
  if (operand == 0) return select(equal(y, 0), 0, p.cotangent * (y * binary(Op::Pow, x, y - 1)));
  return p.cotangent * select(equal(x, 0) & lessEqual(0, y), 0, p.result * log(x));
}

Value ofAngle(const Pullback& p, size_t operand) {
  const Value square = p.in[0] * p.in[0] + p.in[1] * p.in[1];
  return select(equal(square, 0), 0, p.cotangent * (operand == 0 ? p.in[1] : -p.in[0]) / square);
}

}  // namespace

Value elementwiseGradient(const Pullback& p, size_t operand) {
  const Value x = p.in[0];
  const Value y = p.result;
  const Value g = p.cotangent;
  const bool first = operand == 0;
  switch (p.node.op) {
    case Op::Cast: return cast(g, widened(x.dtype()));
    case Op::Surrogate:
    case Op::Pack:
    case Op::Add: return g;
    case Op::Neg: return -g;
    case Op::Abs: return g * select(less(x, 0), -1, cast(less(0, x), x.dtype()));
    case Op::Floor:
    case Op::Trunc:
    case Op::Round: return zerosLike(x);
    case Op::Sqrt: return g / (y * 2);
    case Op::Exp: return g * y;
    case Op::Expm1: return g * (y + 1);
    case Op::Log: return g / x;
    case Op::Log1p: return g / (x + 1);
    case Op::Tanh: return g * (1 - y * y);
    case Op::Erf: return g * bell(x);
    case Op::Erfc: return -g * bell(x);
    case Op::Sin: return g * make(Op::Cos, {x});
    case Op::Cos: return -g * make(Op::Sin, {x});
    case Op::Atan: return g / (x * x + 1);
    case Op::Sub: return first ? g : -g;
    case Op::Mul: return g * p.in[1 - operand];
    case Op::Div: return first ? g / p.in[1] : -g * (x / p.in[1] / p.in[1]);
    case Op::Rem: return first ? g : -g * make(Op::Trunc, {x / p.in[1]});
    case Op::Max:
    case Op::Min: return ofExtreme(p, operand);
    case Op::Select: return operand == 1 ? select(x, g, 0) : select(x, 0, g);
    case Op::Relu: return select(lessEqual(y, 0), 0, g);
    case Op::Clamp: return ofClamp(p, operand);
    case Op::Sigmoid: return g * (1 - y) * y;
    case Op::Silu: return g * sigmoid(x) * (x * (1 - sigmoid(x)) + 1);
    case Op::Gelu: return g * geluSlope(x);
    case Op::GeluTanh: return g * geluTanhSlope(x);
    case Op::Pow: return ofPower(p, operand);
    case Op::Atan2: return ofAngle(p, operand);
    default: fail(SOL_INTERNAL, "{}: it has no floating-point operand", infoOf(p.node.op).name);
  }
}

}  // namespace sol::ir
