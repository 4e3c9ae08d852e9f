// Elementwise functions made of primitives, for composites and framework plugins.
#pragma once

#include "ir/core/value.h"

namespace sol::ir {

inline Value abs(Value x) { return x.dtype() == DType::Bool ? x : make(Op::Abs, {x}); }
inline Value floor(Value x) { return make(Op::Floor, {x}); }
inline Value sqrt(Value x) { return make(Op::Sqrt, {x}); }
inline Value exp(Value x) { return make(Op::Exp, {x}); }
inline Value log(Value x) { return make(Op::Log, {x}); }
inline Value tanh(Value x) { return make(Op::Tanh, {x}); }
inline Value sigmoid(Value x) { return make(Op::Sigmoid, {x}); }
inline Value expm1(Value x) { return make(Op::Expm1, {x}); }
inline Value log1p(Value x) { return make(Op::Log1p, {x}); }
inline Value isNan(Value x) { return ~equal(x, x); }

Value isInfinite(Value x);
// True for -0 too.
Value signBit(Value x);
Value copySign(Value magnitude, Value sign);

// Integers and floats. The quotient rounds down, and the remainder has the divisor's sign.
Value floorDivide(Value a, Value b);
Value floorRemainder(Value a, Value b);
// base^exponent, for the lowest `bits` of an integer exponent.
Value repeatedProduct(Value base, Value exponent, int bits);
// A negative exponent gives the power rounded towards zero.
Value integerPower(Value base, Value exponent);

// Exact at the powers of `base`.
Value logarithm(Value x, double base);
Value asin(Value x);
Value acos(Value x);
Value sinh(Value x);
Value cosh(Value x);
Value asinh(Value x);
Value acosh(Value x);
Value atanh(Value x);
Value hypot(Value a, Value b);
// log(exp(a) + exp(b))
Value logAddExp(Value a, Value b);
Value logSigmoid(Value x);

// The derivative of erf.
Value erfSlope(Value x);

}  // namespace sol::ir
