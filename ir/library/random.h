// Counter-based random numbers: each is a function of a key and its position, so it can be made again, in any order.
#pragma once

#include "ir/core/value.h"

namespace sol::ir {

// Multiples of 2^-24 from 0 up to but not including 1, as float32. `key` is an i64 scalar.
Value uniform(Value key, const Shape& shape);

// What dropout multiplies by: 0 with the probability `rate`, which is a scalar, and otherwise 1 / (1 - rate).
Value dropoutFactors(Value key, const Shape& shape, Value rate);

}  // namespace sol::ir
