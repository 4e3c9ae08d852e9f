#pragma once

#include "ir/value.h"

namespace sol::ir {

// The sum of what several users give to one cotangent, without the zeros that slices and gathers surround theirs with.
Value sumOf(std::vector<Value> terms);

}  // namespace sol::ir
