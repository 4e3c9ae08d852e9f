// Transcendental functions of float32 and float64. Results are good to 5e-7 and 4e-15 of their size. For sin and cos
// that holds of the size of the angle within its turn, and for erfc of the size times x * x + 1.
#pragma once

#include "ir/kernel/builder.h"

namespace sol::ir::loop {

inline int fractionBits(DType dtype) { return dtype == DType::F64 ? 52 : 23; }
inline Value bitsOf(Value x) { return bitcast(x, signedOfWidth(bytesOf(x.dtype()))); }

Value exp(Value x);
Value log(Value x);
Value tanh(Value x);
Value erf(Value x);
Value erfc(Value x);
Value sin(Value x);
Value cos(Value x);
Value atan(Value x);

}  // namespace sol::ir::loop
