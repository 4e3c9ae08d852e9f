// Ways to rearrange and index tensors, as ONNX, TensorFlow and NumPy all have them.
#pragma once

#include "plugins/frameworks/common/call.h"

namespace sol::frontend {

inline Value scalarOf(ir::Graph& graph, DType dtype, double value) {
  return constant(graph, {dtype, {}}, ir::Scalar::ofReal(dtype, value));
}
// Of i64.
Value vectorOf(ir::Graph& graph, std::span<const Size> sizes);
// The sizes from `first` up to but not including `last`.
inline Shape between(const Shape& shape, int first, int last) { return pick(shape, ir::axesBetween(first, last)); }
// As a shape that a node may have.
Shape usable(Call& c, Shape shape);

// As Python's x[start:end:step] along one axis.
Value sliced(Call& c, Value x, int axis, const std::optional<Size>& start, const std::optional<Size>& end,
             int64_t step);
// Removes these axes, or all dimensions of size 1 if none are given.
Value squeezed(Call& c, Value x, const std::vector<int64_t>& axes);
// The axes are the result's.
Value unsqueezed(Value x, const std::vector<int64_t>& axes);
Value joined(Call& c, std::vector<Value> parts, int axis);
std::vector<Value> pieces(Call& c, Value x, int axis, const Shape& lengths);
Value tiled(Call& c, Value x, const Shape& repeats);

enum class Border : uint8_t { Constant, Edge, Reflect, Symmetric, Wrap };
// A negative amount cuts elements off.
Value padded(Call& c, Value x, int axis, const Size& before, const Size& after, Border border, Value filling);
// Zeroes what lies outside the diagonals from `lowest` to `highest` of the last two dimensions.
Value banded(Value x, Value lowest, Value highest);
// From `start` up to but not including `limit`, which are operands of `c`, as is the step.
Value range(Call& c, size_t start, size_t limit, size_t step);

// As i64. An index out of range fails a check. With `wraps`, negative ones count from the end.
Value checkedIndex(Value index, const Size& size, bool wraps = true);
// Gather: the index's dimensions replace `axis`. Its first `batch` dimensions are shared with x.
Value taken(Call& c, Value x, int axis, Value index, int batch = 0, bool wraps = true);
// For GatherND and ScatterND: the index's last dimension has coordinates in x, after `batch` shared dimensions.
std::vector<Value> coordinatesFrom(Call& c, Value x, Value index, int batch = 0, bool wraps = true);
// One-hot: a new dimension of `depth` at `axis`, which is true at the index.
Value isAt(Call& c, Value index, const Size& depth, int axis);

Value trueCount(Value mask);
// The row-major positions of the `count` true elements.
Value truePositions(Call& c, Value mask, const Size& count);
// The same as coordinates, with a row for each dimension.
Value trueCoordinates(Call& c, Value mask, const Size& count);

}  // namespace sol::frontend
