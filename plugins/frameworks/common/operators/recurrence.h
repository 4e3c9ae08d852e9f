#pragma once

#include "plugins/frameworks/common/sizes.h"

namespace sol::frontend {

// Computes the next state. It may use no tensor but those that it is given.
using Step = std::function<Value(Value state, Value row, const std::vector<Value>& arguments)>;

// The state after each row of the sequence, stacked.
Value scanRows(Value first, Value sequence, const std::vector<Value>& arguments, const Step& step);
// The same with the steps written out, which gives it a gradient and fixes the sequence's length.
Value unroll(Sizes& sizes, Value first, Value sequence, const std::vector<Value>& arguments, const Step& step);

}  // namespace sol::frontend
