// NumPy's operators. The tracer has asked NumPy for each one's dtypes, and has converted the operands to those.
#pragma once

#include "plugins/frameworks/common/operators/arithmetic.h"
#include "plugins/frameworks/common/operators/arrays.h"
#include "plugins/frameworks/common/table.h"

namespace sol::numpy {

using namespace frontend;

void addArrays(Operators& table);
void addUfuncs(Operators& table);

}  // namespace sol::numpy
