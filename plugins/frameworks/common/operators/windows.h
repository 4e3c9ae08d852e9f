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
  bool isSame() const { return fit == Fit::SameUpper || fit == Fit::SameLower; }
  // On both sides together. It is negative if the windows leave elements out.
  Size samePadding(size_t i, const Size& size) const {
    return (ceilDiv(size, strides[i]) - 1) * strides[i] + reach(i) - size;
  }
  // Settles the padding, and returns the result's shape.
  Shape settle(Call& c, const Shape& input);

  Shape after;  // The padding after the input.
  Fit fit = Fit::Floor;
  std::set<size_t> padded;  // The dimensions along which the input has its SAME padding already.
  bool clips = false;       // A window that is wider than the input by less than a stride is cut to it.
  bool overhangs = false;   // Once it is settled: the last window may reach past the padding.
};

// Kernels are made for a fixed padding, and SAME padding with a stride depends on the size. So where that is variable,
// this pads x, and notes it in the sweep.
Value withVariablePadding(Value x, Sweep& sweep, Value filling);

// The weights are [filters, channels of a group, ...].
Value convolved(Call& c, Value x, Value weights, Sweep sweep, int64_t groups);
Value pooled(Call& c, Op op, Value x, Sweep sweep);
Value averaged(Call& c, Value x, Sweep sweep, bool countsPadding);

// Batch norm by given statistics, which are vectors, along `axis`.
Value standardized(Call& c, Value x, int axis, Value scale, Value bias, const ir::Moments& moments, Value epsilon);

}  // namespace sol::frontend
