// Interpolation, for resizing and grid sampling. Positions count elements, and have the tensor's dtype.
#pragma once

#include <functional>

#include "ir/core/value.h"

namespace sol::ir {

enum class Filter : uint8_t { Nearest, Linear, Cubic };

// Reads `axis` at a vector of positions. Positions out of range read the edge element.
Value resample(Value x, int axis, Value positions, Filter filter);

// Resizes `axis` to `size` elements that lie `step` apart, with antialiasing: the filter widens with the step.
Value resampleSmoothly(Value x, int axis, const Size& size, double step, Filter filter);

// Reads x[batch, channel, ...] at points, with one tensor of positions [batch, 1, ...] for each further dimension.
// `bound` may move a tap's position along a dimension; taps that are still outside count as zero.
Value sampleAt(Value x, const std::vector<Value>& positions, Filter filter,
               const std::function<Value(Value position, int axis)>& bound);

}  // namespace sol::ir
