#include "ir/library/functions.h"

#include <cmath>
#include <numbers>

namespace sol::ir {
namespace {

// From here on, x * x + 1 is x * x in every dtype.
constexpr double kLarge = 0x1p28;

// Where the truncated quotient is one too large.
Value roundedUp(Value remainder, Value divisor) {
  return ~equal(remainder, 0) & binary(Op::Xor, less(remainder, 0), less(divisor, 0));
}

// exp(|x|) / 2, which is finite a little further than exp(|x|).
Value halfExp(Value x) {
  const Value root = exp(abs(x) * 0.5);
  return root * 0.5 * root;
}

// sinh(x), the odd part of the exponential function.
Value oddPart(Value x) {
  const Value growth = expm1(abs(x));
  return copySign(select(less(abs(x), 20), (growth + growth / (growth + 1)) * 0.5, halfExp(x)), x);
}

Value evenPart(Value x) { return halfExp(x) + 0.25 / halfExp(x); }

Value cosineOf(Value sine) { return sqrt((1 - sine) * (sine + 1)); }

}  // namespace

Value isInfinite(Value x) { return isFloat(x.dtype()) ? equal(abs(x), HUGE_VAL) : isNan(x); }

Value signBit(Value x) { return less(isFloat(x.dtype()) ? bitcast(x, signedOfWidth(bytesOf(x.dtype()))) : x, 0); }

Value copySign(Value magnitude, Value sign) { return select(signBit(sign), -abs(magnitude), abs(magnitude)); }

Value floorDivide(Value a, Value b) {
  const Value remainder = binary(Op::Rem, a, b);
  const Value excess = cast(roundedUp(remainder, b), a.dtype());
  if (!isFloat(a.dtype())) return a / b - excess;
  // floor(a / b) would be wrong where the division rounds up to a whole number.
  const Value quotient = make(Op::Round, {(a - remainder) / b - excess});
  return select(equal(b, 0), a / b, select(equal(quotient, 0), copySign(quotient, a / b), quotient));
}

Value floorRemainder(Value a, Value b) {
  const Value remainder = binary(Op::Rem, a, b);
  return select(roundedUp(remainder, b), remainder + b, remainder);
}

Value repeatedProduct(Value base, Value exponent, int bits) {
  Value result = number(base, 1);
  for (int i = 0; i < bits; ++i, base = base * base) {
    result = result * select(cast(binary(Op::And, binary(Op::ShiftRight, exponent, i), 1), DType::Bool), base, 1);
  }
  return result;
}

Value integerPower(Value base, Value exponent) {
  return select(less(exponent, 0) & ~equal(abs(base), 1), 0,
                repeatedProduct(base, exponent, 8 * bytesOf(base.dtype())));
}

Value logarithm(Value x, double base) {
  const Value result = cast(log(cast(x, DType::F64)) / std::log(base), x.dtype());
  if (x.dtype() != DType::F64) return result;
  const Value whole = make(Op::Round, {result});
  return customGradient(select(equal(binary(Op::Pow, base, whole), x), whole, result), result);
}

Value asin(Value x) { return withSlope(binary(Op::Atan2, x, cosineOf(x)), x, 1 / cosineOf(x)); }

Value acos(Value x) { return withSlope(binary(Op::Atan2, cosineOf(x), x), x, -1 / cosineOf(x)); }

Value sinh(Value x) { return withSlope(oddPart(x), x, evenPart(x)); }

Value cosh(Value x) { return withSlope(evenPart(x), x, oddPart(x)); }

Value asinh(Value x) {
  const Value size = abs(x);
  const Value usual = log1p(size + x * x / (sqrt(x * x + 1) + 1));
  return withSlope(copySign(select(less(size, kLarge), usual, log(size) + std::numbers::ln2), x), x,
                   1 / sqrt(x * x + 1));
}

Value acosh(Value x) {
  const Value usual = log1p(x - 1 + sqrt(x - 1) * sqrt(x + 1));
  return withSlope(select(less(x, kLarge), usual, log(x) + std::numbers::ln2), x, 1 / sqrt(x * x - 1));
}

Value atanh(Value x) { return withSlope(copySign(log1p(abs(x) * 2 / (1 - abs(x))) * 0.5, x), x, 1 / (1 - x * x)); }

Value hypot(Value a, Value b) {
  const Value high = larger(abs(a), abs(b));
  const Value ratio = select(equal(high, 0), 0, smaller(abs(a), abs(b)) / high);
  const Value length = select(isInfinite(a) | isInfinite(b), HUGE_VAL, high * sqrt(ratio * ratio + 1));
  return customGradient(length, a * detached(a / length) + b * detached(b / length));
}

Value logAddExp(Value a, Value b) {
  const Value sum = select(isInfinite(a) & equal(a, b), a, larger(a, b) + log1p(exp(-abs(a - b))));
  return customGradient(sum, a * detached(sigmoid(a - b)) + b * detached(sigmoid(b - a)));
}

Value logSigmoid(Value x) { return withSlope(smaller(x, 0) - log1p(exp(-abs(x))), x, sigmoid(-x)); }

Value erfSlope(Value x) { return exp(-(x * x)) * (2 * std::numbers::inv_sqrtpi); }

}  // namespace sol::ir
