// IEEE arithmetic on float64, for devices that have none. Each number is the u64 with its bits, and results are
// rounded to the nearest even.
#pragma once

#include "ir/loop/builder.h"

namespace sol::gpu::soft {

using ir::loop::Value;

// Any elementwise primitive on floats that the loop IR has, but for casts.
Value apply(ir::Op op, const std::vector<Value>& operands);

// From and to float32, integers and booleans.
Value widened(Value x);
Value narrowed(Value x, DType dtype);

}  // namespace sol::gpu::soft
