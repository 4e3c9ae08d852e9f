// Elementwise composites: activations, and the functions that are defined in primitives.
#include "ir/library/functions.h"

#include <cmath>
#include <numbers>

#include "ir/ops/rows.h"

namespace sol::ir {
namespace {

Value onePlusExpOfMinus(Value x) { return make(Op::Exp, {make(Op::Neg, {x})}) + 1; }

// Adding and then subtracting a number whose ulp is 1 rounds off the fraction.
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
Value powerOfMagnitude(Value x, Value y) {
  return cast(exp(cast(y, DType::F64) * log(cast(x, DType::F64))), x.dtype());
}

Value power(Value x, Value y) {
  Value magnitude = x.dtype() == DType::F64 ? powerOfMagnitude(abs(x), y) : make(Op::PowOfMagnitude, {abs(x), y});
  const Value whole = equal(floor(y), y);
  if (x.dtype() == DType::F64) {  // It has no wider type, so repeated multiplication keeps 2^3 exactly 8.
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

Value geluTanh(Value x) {
  const Value inner = (x + x * x * x * 0.044715) * std::sqrt(2 / std::numbers::pi);
  return make(Op::Mul, {x * 0.5, make(Op::Tanh, {inner}) + 1});
}

Value geluSlope(Value x) {
  // With the same erfc as the result has, since the backward pass often computes that again too.
  const Value scaled = x * -std::sqrt(0.5);
  return (make(Op::Erfc, {scaled}) - scaled * erfSlope(scaled)) * 0.5;
}

Value geluTanhSlope(Value x) {
  const double factor = std::sqrt(2 / std::numbers::pi);
  const Value t = tanh((x + x * x * x * 0.044715) * factor);
  return (t + 1 + x * (1 - t * t) * (x * x * (3 * 0.044715 * factor) + factor)) * 0.5;
}

Value ofClamp(const Pullback& p, size_t operand) {
  const Value x = p.in[0];
  const Value low = p.in[1];
  const Value high = p.in[2];
  const Value chosen = operand == 0   ? lessEqual(low, x) & lessEqual(x, high)
                       : operand == 1 ? less(x, low) & lessEqual(low, high)
                                      : less(high, x) | less(high, low);
  return select(chosen, p.gradient, 0);
}

Value ofPower(const Pullback& p, size_t operand) {
  const Value x = p.in[0];
  const Value y = p.in[1];
  if (operand == 0) return select(equal(y, 0), 0, p.gradient * (y * binary(Op::Pow, x, y - 1)));
  return p.gradient * select(equal(x, 0) & lessEqual(0, y), 0, p.result * log(x));
}

Value ofAngle(const Pullback& p, size_t operand) {
  const Value square = p.in[0] * p.in[0] + p.in[1] * p.in[1];
  return select(equal(square, 0), 0, p.gradient * (operand == 0 ? p.in[1] : -p.in[0]) / square);
}

using In = const std::vector<Value>&;
using N = const Node&;
using P = const Pullback&;

// Takes the gradient, and then the definition.
constexpr OpInfo composite(Op op, std::string_view name, int operands, Domain domain, PrecisionClass precision,
                           decltype(OpInfo::gradient) gradient, decltype(OpInfo::decompose) decompose) {
  return {op, name, Family::Elementwise, operands, domain, precision, inferElementwise, gradient, decompose};
}

constexpr std::array kRows{
    composite(
        Op::Relu, "relu", 1, Number, Follow, [](P p, size_t) { return select(lessEqual(p.result, 0), 0, p.gradient); },
        [](N, In in) { return larger(in[0], 0); }),
    composite(Op::Clamp, "clamp", 3, Number, Follow, ofClamp,
              [](N, In in) { return make(Op::Min, {make(Op::Max, {in[0], in[1]}), in[2]}); }),
    composite(
        Op::Sigmoid, "sigmoid", 1, Float, Follow, [](P p, size_t) { return p.gradient * (1 - p.result) * p.result; },
        [](N, In in) { return elementwise(Op::Div, {number(in[0], 1), onePlusExpOfMinus(in[0])}); }),
    composite(
        Op::Silu, "silu", 1, Float, Follow,
        [](P p, size_t) { return p.gradient * sigmoid(p.in[0]) * (p.in[0] * (1 - sigmoid(p.in[0])) + 1); },
        [](N, In in) { return in[0] / onePlusExpOfMinus(in[0]); }),
    composite(
        Op::Gelu, "gelu", 1, Float, Follow, [](P p, size_t) { return p.gradient * geluSlope(p.in[0]); },
        [](N, In in) { return make(Op::Mul, {in[0] * 0.5, make(Op::Erfc, {in[0] * -std::sqrt(0.5)})}); }),
    composite(
        Op::GeluTanh, "gelu_tanh", 1, Float, Follow, [](P p, size_t) { return p.gradient * geluTanhSlope(p.in[0]); },
        [](N, In in) { return geluTanh(in[0]); }),
    composite(Op::Trunc, "trunc", 1, Float, Never, ofStep,
              [](N, In in) { return select(less(in[0], 0), -floor(-in[0]), floor(in[0])); }),
    composite(Op::Round, "round", 1, Float, Never, ofStep, [](N, In in) { return roundToEven(in[0]); }),
    composite(
        Op::Expm1, "expm1", 1, Float, Never, [](P p, size_t) { return p.gradient * (p.result + 1); },
        [](N, In in) { return expMinusOne(in[0]); }),
    composite(
        Op::Log1p, "log1p", 1, Float, Never, [](P p, size_t) { return p.gradient / (p.in[0] + 1); },
        [](N, In in) { return logOfOnePlus(in[0]); }),
    composite(Op::Pow, "pow", 2, Float, Never, ofPower, [](N, In in) { return power(in[0], in[1]); }),
    composite(Op::PowOfMagnitude, "pow_of_magnitude", 2, Float, Exempt, nullptr,
              [](N, In in) { return powerOfMagnitude(in[0], in[1]); }),
    composite(Op::Atan2, "atan2", 2, Float, Never, ofAngle, [](N, In in) { return angle(in[0], in[1]); }),
};

}  // namespace

std::span<const OpInfo> compositeFunctionRows() { return kRows; }

}  // namespace sol::ir
