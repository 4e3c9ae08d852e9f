#include "plugins/frameworks/common/operators/arrays.h"

#include <algorithm>
#include <cmath>

#include "ir/core/verifier.h"

namespace sol::frontend {
namespace {

// Resolves a negative position, and clamps it to `low` and `high`.
Size bounded(Call& c, Size position, const Size& size, const Size& low, const Size& high) {
  if (position.offset() >= kMaxElements) return high;
  if (position.offset() <= -kMaxElements) return low;
  if (c.sizes.less(position, 0)) position = position + size;
  return c.sizes.less(position, low) ? low : c.sizes.less(high, position) ? high : position;
}

// The length of a range of floats, whose bounds and step are these operands.
Size realSteps(Call& c, size_t start, size_t limit, size_t step) {
  const double stride = c.realsIn(step).at(0);
  const std::optional<Fraction> whole = c.folding.fractionOf(c[limit] - c[start]);
  const std::optional<Fraction> each = Fraction::of(stride);
  if (whole && each && !whole->numerator.isConstant() && stride != 0) {
    const Size span = whole->numerator * (stride < 0 ? -each->divisor : each->divisor);
    return c.sizes.less(span, 0) ? 0 : ceilDiv(span, whole->divisor * std::abs(each->numerator.constant()));
  }
  const double span = c.realsIn(limit).at(0) - c.realsIn(start).at(0);
  return countOf(std::max(std::ceil(ir::Scalar::ofReal(c[start].dtype(), span / stride).real), 0.0));
}

}  // namespace

Value vectorOf(ir::Graph& graph, std::span<const Size> sizes) {
  std::vector<Value> items;
  for (const Size& size : sizes) items.push_back(reshape(extent(graph, size), {1}));
  return items.empty() ? constant(graph, {DType::I64, {0}}, {}) : concat(items, 0);
}

Shape usable(Call& c, Shape shape) {
  require(shape.size() <= ir::kMaxRank, "a shape has too many dimensions");
  for (const Size& size : shape)
    require(c.sizes.recorded(size) <= kMaxElements && !c.sizes.less(size, 0), "a size is negative, or past the limit");
  return shape;
}

Value sliced(Call& c, Value x, int axis, const std::optional<Size>& start, const std::optional<Size>& end,
             int64_t step) {
  require(step != 0, "a step is 0");
  step = std::clamp(step, -kMaxElements, kMaxElements);
  const Size& size = x.shape()[axis];
  const auto [low, high] = step > 0 ? std::pair(Size(0), size) : std::pair(Size(-1), size - 1);
  const Size first = start ? bounded(c, *start, size, low, high) : step > 0 ? low : high;
  const Size last = end ? bounded(c, *end, size, low, high) : step > 0 ? high : low;
  const Size span = step > 0 ? last - first : first - last;
  if (c.sizes.less(span, 0)) return slice(x, axis, 0, 0);
  return slice(x, axis, first, ceilDiv(span, std::abs(step)), step);
}

Value squeezed(Call& c, Value x, const std::vector<int64_t>& axes) {
  Axes gone = wrapped(axes, x.rank());
  for (const int axis : gone) c.sizes.requireEqual(x.shape()[axis], 1);
  for (int axis = 0; axis < x.rank() && axes.empty(); ++axis) {
    if (c.sizes.equal(x.shape()[axis], 1)) gone.push_back(axis);
  }
  return withoutAxes(x, gone);
}

Value unsqueezed(Value x, const std::vector<int64_t>& axes) {
  require(axes.size() <= ir::kMaxRank, "it adds too many dimensions");
  Axes places = wrapped(axes, x.rank() + static_cast<int>(axes.size()));
  std::ranges::sort(places);
  Shape shape = x.shape();
  require(std::ranges::adjacent_find(places) == places.end(), "an axis is given twice");
  for (const int axis : places) shape.insert(shape.begin() + axis, 1);
  return reshape(x, shape);
}

Value joined(Call& c, std::vector<Value> parts, int axis) {
  const Value first = parts.at(0);
  std::erase_if(parts, [&](Value part) { return part.shape()[axis] == 0; });
  for (const Value part : parts) {
    for (int i = 0; i < part.rank(); ++i) {
      if (i != axis) c.sizes.requireEqual(part.shape()[i], parts.front().shape()[i]);
    }
  }
  return parts.empty() ? first : concat(parts, axis);
}

std::vector<Value> pieces(Call& c, Value x, int axis, const Shape& lengths) {
  for (const Size& length : lengths) usable(c, {length});
  return consecutiveSlices(c.sizes, x, axis, lengths);
}

Value tiled(Call& c, Value x, const Shape& repeats) {
  require(std::ssize(usable(c, repeats)) == x.rank(), "it needs a count for each dimension");
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (repeats[axis] == 1) continue;
    Shape shape = x.shape();
    Shape stacked = shape;
    stacked.insert(stacked.begin() + axis, repeats[axis]);
    shape[axis] = shape[axis] * repeats[axis];
    x = x.shape()[axis] == 1 ? broadcast(x, shape) : reshape(broadcast(withAxis(x, axis), stacked), shape);
  }
  return x;
}

Value padded(Call& c, Value x, int axis, const Size& before, const Size& after, Border border, Value filling) {
  const Size size = usable(c, {x.shape()[axis] + before + after}).front();
  if (border == Border::Constant) return padAxis(x, axis, before, size, cast(filling, x.dtype()));
  const Size cut = c.sizes.less(before, 0) ? before * -1 : 0;
  x = sliced(c, x, axis, cut, c.sizes.less(after, 0) ? std::optional(after) : std::nullopt, 1);
  if (size == x.shape()[axis]) return x;
  require(c.sizes.less(0, x.shape()[axis]), "it has no elements to repeat");
  const Value place = ramp(c.graph, size) - extent(c.graph, before + cut);
  const Value length = extent(c.graph, x.shape()[axis]);
  if (border == Border::Edge) return lookUp(x, axis, place);
  if (border == Border::Wrap) return lookUp(x, axis, floorRemainder(place, length));
  const Value period = border == Border::Reflect ? length * 2 - 2 : length * 2;
  const Value phase = floorRemainder(place, period);
  return lookUp(x, axis, select(less(phase, length), phase, period - phase - (border == Border::Reflect ? 0 : 1)));
}

Value banded(Value x, Value lowest, Value highest) {
  const Shape matrix = between(x.shape(), x.rank() - 2, x.rank());
  const Value diagonal = iota(*x.graph, matrix, 1) - iota(*x.graph, matrix, 0);
  return select(lessEqual(lowest, diagonal) & lessEqual(diagonal, highest), x, 0);
}

Value range(Call& c, size_t start, size_t limit, size_t step) {
  const DType dtype = c[start].dtype();
  if (isFloat(dtype)) {
    const Size count = realSteps(c, start, limit, step);
    return cast(ramp(c.graph, count), dtype) * reshape(c[step], {}) + reshape(c[start], {});
  }
  const int64_t stride = c.integerIn(step);
  require(stride != 0 && stride != INT64_MIN, "a step is 0");
  const Size span = (c.sizeIn(limit) - c.sizeIn(start)) * (stride < 0 ? -1 : 1);
  const Size count = c.sizes.less(span, 0) ? 0 : ceilDiv(span, std::abs(stride));
  return cast(ramp(c.graph, count) * extent(c.graph, stride) + extent(c.graph, c.sizeIn(start)), dtype);
}

Value checkedIndex(Value index, const Size& size, bool wraps) {
  require(!isFloat(index.dtype()), "its indices are not integers");
  return indexInRange(index, size, wraps);
}

Value taken(Call& c, Value x, int axis, Value index, int batch, bool wraps) {
  const Size& size = x.shape()[axis];
  if (product(index.shape()) == 1 && batch == 0 && !isFloat(index.dtype()) && c.folding.knows(index)) {
    Size position = c.folding.of(index).front().integer;
    if (wraps && c.sizes.less(position, 0)) position = position + size;
    if (c.sizes.less(position, 0) || !c.sizes.less(position, size))
      fail(SOL_INVALID, "its index {} is out of range for a size of {}", c.sizes.recorded(position), size.text());
    Shape shape = x.shape();
    shape.insert(shape.erase(shape.begin() + axis), index.rank(), 1);
    return reshape(slice(x, axis, position, 1), shape);
  }
  index = checkedIndex(index, size, wraps);
  if (batch == 0) return lookUp(x, axis, index);
  require(batch > 0 && batch <= axis && batch <= index.rank(), "its batch dimensions do not fit");
  for (int i = 0; i < batch; ++i) c.sizes.requireEqual(x.shape()[i], index.shape()[i]);
  const Shape own = between(index.shape(), batch, index.rank());
  std::vector<Value> coordinates = coordinatesInPlaceOf(x.shape(), axis, {broadcast(number(index, 0), own)});
  Shape aligned = index.shape();
  aligned.insert(aligned.begin() + batch, axis - batch, 1);
  aligned.resize(coordinates[axis].rank(), 1);
  coordinates[axis] = broadcast(reshape(index, aligned), coordinates[axis].shape());
  return gather(x, coordinates);
}

std::vector<Value> coordinatesFrom(Call& c, Value x, Value index, int batch, bool wraps) {
  const int last = index.rank() - 1;
  const int64_t depth = c.sizes.fix(index.shape().back());
  require(batch >= 0 && batch <= last && depth > 0 && batch + depth <= x.rank(), "its indices do not fit its data");
  std::vector<Value> indices;
  for (int i = 0; i < batch + depth; ++i) {
    if (i < batch) c.sizes.requireEqual(x.shape()[i], index.shape()[i]);
    indices.push_back(i < batch ? iota(c.graph, between(index.shape(), 0, last), i)
                                : checkedIndex(take(index, last, i - batch), x.shape()[i], wraps));
  }
  return coordinatesInPlaceOf(x.shape(), 0, indices);
}

Value isAt(Call& c, Value index, const Size& depth, int axis) {
  return equal(withAxis(cast(index, DType::I64), axis), ramp(c.graph, usable(c, {depth})[0], axis, index.rank() + 1));
}

Value trueCount(Value mask) {
  return reshape(reduce(Op::ReduceSum, cast(cast(mask, DType::Bool), DType::I64), ir::axesBetween(0, mask.rank())), {});
}

// The false ones all go to one place past the end.
Value truePositions(Call& c, Value mask, const Size& count) {
  mask = reshape(cast(mask, DType::Bool), {product(mask.shape())});
  const Value places = select(mask, make(Op::ScanSum, {cast(mask, DType::I64)}, {0}) - 1, extent(c.graph, count));
  const Value blank = constant(c.graph, {DType::I64, usable(c, {count + 1})}, {});
  return slice(scatter(Op::ScatterSet, blank, ramp(c.graph, mask.shape()[0]), {places}), 0, 0, count);
}

Value trueCoordinates(Call& c, Value mask, const Size& count) {
  const Value positions = withAxis(truePositions(c, mask, count), 0);
  std::vector<Value> rows;
  for (int axis = 0; axis < mask.rank(); ++axis) {
    const Value stride = extent(c.graph, product(between(mask.shape(), axis + 1, mask.rank())));
    rows.push_back(binary(Op::Rem, positions / stride, extent(c.graph, mask.shape()[axis])));
  }
  return rows.empty() ? slice(positions, 0, 0, 0) : concat(rows, 0);
}

}  // namespace sol::frontend
