// Ways to rearrange and search tensors, made of primitives, for framework plugins.
#pragma once

#include "ir/core/value.h"

namespace sol::ir {

// A vector, shaped to lie along `axis` of a tensor of that rank.
Value along(Value vector, int axis, int rank);
// Drops dimensions of size 1.
Value withoutAxes(Value x, const Axes& axes);
Value concat(const std::vector<Value>& parts, int axis);
// Adds elements before one dimension, and after it up to `size`.
Value padAxis(Value x, int axis, const Size& before, const Size& size, Value filling);
Value flip(Value x, int axis);
// Takes an element of each part in turn.
Value interleave(std::vector<Value> parts, int axis);
// Follows each element with `step` - 1 zeros.
Value spaced(Value x, int axis, int64_t step);

// The coordinates for a gather or a scatter that follows `index` along one axis, and stays in place along the others.
std::vector<Value> coordinatesAlong(Value index, int axis);
// The coordinates for advanced indexing, as in NumPy: `indices` index consecutive dimensions of `shape` from `first`
// on, and their own shape replaces those dimensions.
std::vector<Value> coordinatesInPlaceOf(const Shape& shape, int first, const std::vector<Value>& indices);
Value gather(Value x, std::vector<Value> coordinates);
Value scatter(Op op, Value x, Value updates, std::vector<Value> coordinates);
// An embedding lookup: gathers along `axis`, which the index's dimensions replace.
Value lookUp(Value x, int axis, Value index);

// The positions of the `count` first elements in stable order. NaN is the largest number.
Value sortedPositions(Value x, int axis, bool descending, const Size& count);
// The positions of the elements that have these ranks in stable ascending order. `ranks` are broadcast along the other
// axes.
Value rankedPositions(Value x, int axis, Value ranks);

// One dimension of a sliding window.
struct Slide {
  Size extent;
  Size stride;
  Size dilation;
  Size padding;
};
inline Slide slideOf(const Window& window, size_t i) {
  return {window.extents[i], window.strides[i], window.dilations[i], window.padding[i]};
}
// im2col along one axis: splits it into the window's taps and its `count` positions.
Value patches(Value x, int axis, const Slide& slide, const Size& count, Value filling);
// The reverse (col2im): sums the taps at `axis` and the positions after it into one dimension of `size`.
Value overlapAdd(Value x, int axis, const Slide& slide, const Size& size);

}  // namespace sol::ir
