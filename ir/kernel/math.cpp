#include "ir/kernel/math.h"

#include <cmath>
#include <limits>
#include <numbers>

namespace sol::ir::loop {
namespace {

constexpr int kFractionBits = 23;
constexpr int kExponentBias = 127;

// ln 2 in two parts. The first has so few bits that its product with an exponent is exact.
constexpr double kLn2High = 355.0 / 512;
constexpr double kLn2Low = std::numbers::ln2 - kLn2High;

// Coefficients from the constant term up.
Value polynomial(Value x, std::initializer_list<double> coefficients) {
  auto coefficient = std::rbegin(coefficients);
  Value sum = number(x, *coefficient);
  while (++coefficient != std::rend(coefficients)) sum = fma(sum, x, number(x, *coefficient));
  return sum;
}

Value powerOfTwo(Value exponent) {
  return bitcast(shift(Code::ShiftLeft, exponent + number(exponent, kExponentBias), kFractionBits), DType::F32);
}

// 2^n e^r with |r| <= ln(2) / 2, and Taylor's series for e^r.
Value exp(Value x) {
  // Masked attention is full of -inf, and underflow is slow on some processors: go round it.
  const Value vanishes = less(x, number(x, -104));
  x = select(vanishes, number(x, 0), compute(Op::Min, {x, number(x, 89)}));
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  const Value rounder = number(x, 0x1.8p23);
  const Value shifted = fma(x, number(x, std::numbers::log2e), rounder);
  const Value n = shifted - rounder;
  const Value r = fma(n, number(x, -kLn2Low), fma(n, number(x, -kLn2High), x));
  const Value series = polynomial(r, {1, 1, 1. / 2, 1. / 6, 1. / 24, 1. / 120, 1. / 720, 1. / 5040});
  // In two factors, because 2^n alone can be out of range where the result is not.
  const Value exponent = bitcast(shifted, DType::I32) - bitcast(rounder, DType::I32);
  const Value half = shift(Code::ShiftRight, exponent, 1);
  return select(vanishes, number(x, 0), series * powerOfTwo(half) * powerOfTwo(exponent - half));
}

// n ln 2 + ln m with m within a factor of sqrt(2) of 1, and ln m = 2 atanh((m - 1) / (m + 1)).
Value log(Value x) {
  const Value subnormal = less(x, number(x, std::numeric_limits<float>::min()));
  const Value bits = bitcast(select(subnormal, x * number(x, 0x1p23), x), DType::I32);
  const Value exponent =
      shift(Code::ShiftRight, bits - bitcast(number(x, std::numbers::sqrt2 / 2), DType::I32), kFractionBits);
  const Value m = bitcast(bits - shift(Code::ShiftLeft, exponent, kFractionBits), DType::F32);
  const Value n = cast(exponent, DType::F32) - select(subnormal, number(x, kFractionBits), number(x, 0));
  const Value s = (m - number(x, 1)) / (m + number(x, 1));
  const Value series = s * polynomial(s * s, {2, 2. / 3, 2. / 5, 2. / 7, 2. / 9});
  const Value finite = fma(n, number(x, kLn2High), fma(n, number(x, kLn2Low), series));
  const Value notPositive = select(compute(Op::Equal, {x, number(x, 0)}), number(x, -HUGE_VAL), number(x, NAN));
  return select(less(number(x, 0), x), select(less(x, number(x, HUGE_VAL)), finite, x), notPositive);
}

Value signOf(Value x) { return select(less(x, number(x, 0)), number(x, -1), number(x, 1)); }

// Near 0, where the form with exp would cancel, Lambert's continued fraction.
Value tanh(Value x) {
  const Value magnitude = compute(Op::Abs, {x});
  const Value small = less(magnitude, number(x, 0.75));
  const Value growth = exp(compute(Op::Min, {magnitude + magnitude, number(x, 40)}));
  const Value above =
      select(small, x * polynomial(x * x, {1, 105. / 945, 1. / 945}), signOf(x) * (growth - number(x, 1)));
  return above / select(small, polynomial(x * x, {1, 420. / 945, 15. / 945}), growth + number(x, 1));
}

// A minimax rational fit of erf(x) / x in x^2, up to where erf rounds to 1.
Value erf(Value x) {
  const Value z = x * x;
  const Value above =
      polynomial(z, {1.12837915, 0.190406753, 0.0527487653, 0.00376563029, 0.000284883201, 2.05008743e-06});
  const Value below = polynomial(z, {1, 0.502076332, 0.114109234, 0.0149692433, 0.00116253906, 3.80917414e-05});
  return select(less(number(x, 3.92 * 3.92), z), signOf(x), x * above / below);
}

}  // namespace

Value elementwise(Op op, std::vector<Value> operands) {
  switch (op) {
    case Op::Exp: return exp(operands.front());
    case Op::Log: return log(operands.front());
    case Op::Tanh: return tanh(operands.front());
    case Op::Erf: return erf(operands.front());
    default: return compute(op, std::move(operands));
  }
}

}  // namespace sol::ir::loop
