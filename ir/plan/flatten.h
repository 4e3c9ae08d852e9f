#pragma once

#include "ir/plan/plan.h"

namespace sol::ir {

// Serializes a plan as the tables of sol/plan.h. They do not hold the kernels, which a device compiles.
std::string flattenPlan(const Plan& plan);

}  // namespace sol::ir
