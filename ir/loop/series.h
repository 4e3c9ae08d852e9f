// Transcendental functions of float32 and float64, for arguments of any size. Results are good to 5e-7 and 1e-15 of
// their size, or to the smallest subnormal. Beyond 1, sin and cos may be off by a further 1e-18, which shows only
// beside their zeros. For erfc of a positive x, the bound is x * x + 1 times as large.
#pragma once

#include "ir/loop/builder.h"

namespace sol::ir::loop {

inline int fractionBits(DType dtype) { return dtype == DType::F64 ? 52 : 23; }
inline Value bitsOf(Value x) { return bitcast(x, signedOfWidth(bytesOf(x.dtype()))); }

Value exp(Value x);
// exp(x) + 1. It takes half as long as exp(), because it need not make a subnormal result.
Value expPlusOne(Value x);
// exp(x) for x <= 0, and as fast as expPlusOne(). Results that are subnormal, or nearly so, are flushed to 0.
Value flushedExpOfNegative(Value x);
// a / b, for a `b` of ordinary size. It may be off in the last two places.
Value ratio(Value a, Value b);
Value log(Value x);
// x^y for float32 with x >= 0, in float32 alone.
Value power(Value x, Value y);
Value tanh(Value x);
Value erf(Value x);
Value erfc(Value x);
Value sin(Value x);
Value cos(Value x);
Value atan(Value x);

}  // namespace sol::ir::loop
