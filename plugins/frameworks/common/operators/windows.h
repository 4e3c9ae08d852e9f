// Convolutions and pools of [batch, channel, ...], with any padding on either side.
#pragma once

#include "ir/library/layers.h"
#include "plugins/frameworks/common/call.h"

namespace sol::frontend {

struct Sweep : ir::Window {
  enum class Fit : uint8_t {
    Floor,      // As many windows as fit.
    Ceiling,    // One more than that, if it starts before the far padding.
    SameUpper,  // SAME padding, with the odd element after (upper) or before (lower).
    SameLower,
  };

  Size reach(size_t i) const { return (extents[i] - 1) * dilations[i] + 1; }
  // Settles the padding, and returns the result's shape.
  Shape settle(Call& c, const Shape& input);

  Shape after;  // The padding after the input.
  Fit fit = Fit::Floor;
};

// The weights are [filters, channels of a group, ...].
Value convolved(Call& c, Value x, Value weights, Sweep sweep, int64_t groups);
Value pooled(Call& c, Op op, Value x, Sweep sweep);
Value averaged(Call& c, Value x, Sweep sweep, bool countsPadding);

// Batch norm by given statistics, which are vectors, along `axis`.
Value standardized(Call& c, Value x, int axis, Value scale, Value bias, const ir::Moments& moments, Value epsilon);

}  // namespace sol::frontend
