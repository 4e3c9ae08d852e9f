#include "ir/scalar.h"

#include <algorithm>
#include <cmath>

#include "sdk/error.h"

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

int64_t applyInteger(Op op, DType dtype, int64_t a, int64_t b) {
  const auto x = static_cast<uint64_t>(a);  // Unsigned, so that overflow wraps.
  const auto y = static_cast<uint64_t>(b);
  switch (op) {
    case Op::Cast: return a;
    case Op::Neg: return static_cast<int64_t>(-x);
    case Op::Abs: return a < 0 ? static_cast<int64_t>(-x) : a;
    case Op::Not: return dtype == DType::Bool ? 1 - a : ~a;
    case Op::Add: return static_cast<int64_t>(x + y);
    case Op::Sub: return static_cast<int64_t>(x - y);
    case Op::Mul: return static_cast<int64_t>(x * y);
    case Op::Max: return std::max(a, b);
    case Op::Min: return std::min(a, b);
    case Op::And: return a & b;
    case Op::Or: return a | b;
    case Op::Xor: return a ^ b;
    case Op::Equal: return a == b ? 1 : 0;
    case Op::Less: return a < b ? 1 : 0;
    case Op::LessEqual: return a <= b ? 1 : 0;
    default: fail(SOL_INTERNAL, "{}: not an integer primitive", infoOf(op).name);
  }
}

std::pair<int64_t, int64_t> limitsOf(DType dtype) {
  if (dtype == DType::I64) return {INT64_MIN, INT64_MAX};
  if (dtype == DType::I32) return {INT32_MIN, INT32_MAX};
  return {0, dtype == DType::Bool ? 1 : UINT8_MAX};
}

}  // namespace

Scalar Scalar::ofInteger(DType dtype, int64_t value) {
  switch (dtype) {
    case DType::Bool: return {value != 0 ? 1 : 0};
    case DType::U8: return {static_cast<uint8_t>(value)};
    case DType::I32: return {static_cast<int32_t>(value)};
    case DType::I64: return {value};
    case DType::F32: break;
  }
  return {0, static_cast<float>(value)};
}

Scalar Scalar::ofReal(DType dtype, double value) {
  if (isFloat(dtype)) return {0, static_cast<float>(value)};
  if (dtype == DType::Bool) return {value != 0 ? 1 : 0};
  // Frameworks leave a value out of range undefined.
  return ofInteger(dtype, std::fabs(value) < 0x1p63 ? static_cast<int64_t>(value) : INT64_MIN);
}

Scalar apply(Op op, DType from, DType to, std::span<const Scalar> operands) {
  const Scalar& a = operands.front();
  const Scalar& b = operands.back();
  if (op == Op::Select) return a.integer != 0 ? operands[1] : b;
  if (isFloat(from)) return Scalar::ofReal(to, applyReal(op, a.real, b.real));
  return Scalar::ofInteger(to, applyInteger(op, from, a.integer, b.integer));
}

Scalar identityOf(Op combiner, DType dtype) {
  if (combiner == Op::Add) return {};
  if (isFloat(dtype)) return {0, combiner == Op::Max ? -HUGE_VAL : HUGE_VAL};
  return {combiner == Op::Max ? limitsOf(dtype).first : limitsOf(dtype).second};
}

}  // namespace sol::ir
