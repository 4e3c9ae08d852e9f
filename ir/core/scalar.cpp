#include "ir/core/scalar.h"

#include <cmath>

namespace sol::ir {
namespace {

double applyReal(Op op, double a, double b) {
  switch (op) {
    case Op::Cast: return a;
    case Op::Neg: return -a;
    case Op::Abs: return std::fabs(a);
    case Op::Floor: return std::floor(a);
    case Op::Sqrt: return std::sqrt(a);
    case Op::Exp: return std::exp(a);
    case Op::Log: return std::log(a);
    case Op::Tanh: return std::tanh(a);
    case Op::Erf: return std::erf(a);
    case Op::Erfc: return std::erfc(a);
    case Op::Sin: return std::sin(a);
    case Op::Cos: return std::cos(a);
    case Op::Atan: return std::atan(a);
    case Op::Rem: return std::fmod(a, b);
    case Op::Add: return a + b;
    case Op::Sub: return a - b;
    case Op::Mul: return a * b;
    case Op::Div: return a / b;
    case Op::Max: return std::isnan(b) || a < b ? b : a;
    case Op::Min: return std::isnan(b) || b < a ? b : a;
    case Op::Equal: return a == b ? 1 : 0;
    case Op::Less: return a < b ? 1 : 0;
    case Op::LessEqual: return a <= b ? 1 : 0;
    default: fail(SOL_INTERNAL, "{}: not a floating-point primitive", infoOf(op).name);
  }
}

int64_t divide(Op op, DType dtype, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a);
  const auto y = static_cast<uint64_t>(b);
  if (b == 0) return 0;
  if (!isSigned(dtype)) return static_cast<int64_t>(op == Op::Div ? x / y : x % y);
  if (b == -1) return op == Op::Div ? static_cast<int64_t>(-x) : 0;
  return op == Op::Div ? a / b : a % b;
}

uint32_t hashed(uint32_t x) {
  for (const auto [shift, factor] : kHashRounds) x = (x ^ (x >> shift)) * factor;
  return x;
}

int64_t applyInteger(Op op, DType dtype, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a);  // Unsigned, so that overflow wraps.
  const auto y = static_cast<uint64_t>(b);
  const bool less = isSigned(dtype) ? a < b : x < y;
  const bool negative = isSigned(dtype) && a < 0;
  const bool shiftsAllOut = y >= 8U * bytesOf(dtype);
  switch (op) {
    case Op::Cast: return a;
    case Op::Neg: return static_cast<int64_t>(-x);
    case Op::Abs: return negative ? static_cast<int64_t>(-x) : a;
    case Op::Not: return dtype == DType::Bool ? 1 - a : ~a;
    case Op::Hash: return hashed(x);
    case Op::Add: return static_cast<int64_t>(x + y);
    case Op::Sub: return static_cast<int64_t>(x - y);
    case Op::Mul: return static_cast<int64_t>(x * y);
    case Op::Div:
    case Op::Rem: return divide(op, dtype, a, b);
    case Op::Max: return less ? b : a;
    case Op::Min: return less ? a : b;
    case Op::And: return a & b;
    case Op::Or: return a | b;
    case Op::Xor: return a ^ b;
    case Op::ShiftLeft: return shiftsAllOut ? 0 : static_cast<int64_t>(x << y);
    case Op::ShiftRight:
      return negative ? a >> (shiftsAllOut ? 63 : b) : shiftsAllOut ? 0 : static_cast<int64_t>(x >> y);
    case Op::Equal: return a == b ? 1 : 0;
    case Op::Less: return less ? 1 : 0;
    case Op::LessEqual: return less || a == b ? 1 : 0;
    default: fail(SOL_INTERNAL, "{}: not an integer primitive", infoOf(op).name);
  }
}

}  // namespace

Scalar Scalar::ofInteger(DType dtype, int64_t value) {
  if (isFloat(dtype))
    return ofReal(dtype, dtype == DType::F64 ? static_cast<double>(value) : static_cast<float>(value));
  if (dtype == DType::Bool) return {value != 0 ? 1 : 0};
  const int unused = 64 - 8 * bytesOf(dtype);
  const uint64_t high = static_cast<uint64_t>(value) << unused;
  return {isSigned(dtype) ? static_cast<int64_t>(high) >> unused : static_cast<int64_t>(high >> unused)};
}

Scalar Scalar::ofReal(DType dtype, double value) {
  if (isFloat(dtype)) return ofBits(dtype, encodeFloat(dtype, value));
  if (dtype == DType::Bool) return {value != 0 ? 1 : 0};
  if (dtype == DType::U64 && value >= 0 && value < 0x1p64) return {static_cast<int64_t>(static_cast<uint64_t>(value))};
  // Frameworks leave a value out of range undefined.
  return ofInteger(dtype, std::fabs(value) < 0x1p63 ? static_cast<int64_t>(value) : INT64_MIN);
}

Scalar Scalar::ofBits(DType dtype, uint64_t bits) {
  return isFloat(dtype) ? Scalar{0, decodeFloat(dtype, bits)} : ofInteger(dtype, static_cast<int64_t>(bits));
}

uint64_t Scalar::bits(DType dtype) const {
  return isFloat(dtype) ? encodeFloat(dtype, real) : static_cast<uint64_t>(integer);
}

std::string Scalar::text(DType dtype) const {
  if (!isFloat(dtype)) return std::to_string(integer);
  return dtype == DType::F64 ? fmt::format("{}", real) : fmt::format("{}", static_cast<float>(real));
}

Scalar apply(Op op, DType from, DType to, std::span<const Scalar> operands) {
  const Scalar& a = operands.front();
  const Scalar& b = operands.back();
  if (op == Op::Select) return a.integer != 0 ? operands[1] : b;
  if (op == Op::Bitcast) return Scalar::ofBits(to, a.bits(from));
  if (isFloat(from)) return Scalar::ofReal(to, applyReal(op, a.real, b.real));
  if (from == DType::U64 && isFloat(to)) {
    const uint64_t whole = a.bits(from);
    return Scalar::ofReal(to, to == DType::F64 ? static_cast<double>(whole) : static_cast<float>(whole));
  }
  return Scalar::ofInteger(to, applyInteger(op, from, a.integer, b.integer));
}

Scalar identityOf(Op combiner, DType dtype) {
  if (combiner == Op::Add || combiner == Op::Mul) return Scalar::ofInteger(dtype, combiner == Op::Mul ? 1 : 0);
  if (isFloat(dtype)) return {0, combiner == Op::Max ? -HUGE_VAL : HUGE_VAL};
  const int64_t lowest = isSigned(dtype) ? INT64_MIN >> (64 - 8 * bytesOf(dtype)) : 0;
  return Scalar::ofInteger(dtype, combiner == Op::Max ? lowest : ~lowest);
}

}  // namespace sol::ir
