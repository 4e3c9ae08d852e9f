// TensorFlow's operators. Each file in operators/ adds one kind. An attribute is missing if it has its default value,
// and "dtype" stands for whichever gives the result's type.
#pragma once

#include "plugins/frameworks/common/operators/arithmetic.h"
#include "plugins/frameworks/common/operators/arrays.h"
#include "plugins/frameworks/common/table.h"

namespace sol::tensorflow {

using namespace frontend;

void addArithmetic(Operators& table);
void addIndexing(Operators& table);
void addLayers(Operators& table);
void addRandom(Operators& table);
void addShapes(Operators& table);

}  // namespace sol::tensorflow
