#pragma once

#include "ir/kernel/builder.h"

namespace sol::ir::loop {

// Any elementwise primitive but a cast. exp, log, tanh and erf become plain arithmetic, good to 5e-7 of the result, so
// that no device needs a maths library.
Value elementwise(Op op, std::vector<Value> operands);

}  // namespace sol::ir::loop
