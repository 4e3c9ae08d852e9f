// Lets a gradient take the memory of the saved tensor that it is computed from.
//
// The gradient of a reduction's operand is often a function of that operand alone, and of numbers for each row. So is
// that of a cross-entropy's logits, which are the largest tensor in a language model's training step.
#pragma once

#include "ir/core/value.h"
#include "ir/passes/passes.h"

namespace sol::ir {

// Given the gradient of a view that shows all or nearly all of its operand, returns that of the operand, as an
// elementwise function of the operand and so in its shape. Nothing unless the given one is such a function of `view`,
// and of broadcast values.
std::optional<Value> gradientBeforeView(Value view, Value gradient);

// Where a backward stage is a large saved tensor's only reader, and reads it only to make such a gradient, this makes
// the gradient an output that may have the tensor's address.
void overwriteSavedTensors(Stages& stages, const DeviceTraits& device);

}  // namespace sol::ir
