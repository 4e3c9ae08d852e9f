#pragma once

#include "ir/loop/builder.h"

namespace sol::ir::loop {

// Any elementwise primitive but a cast. Functions become plain arithmetic, so that no device needs a maths library.
Value elementwise(Op op, std::vector<Value> operands);

// As cast(), for 16-bit floats too, which not every processor can convert.
Value convert(Value x, DType dtype);

}  // namespace sol::ir::loop
