#include "ir/library/arrays.h"

#include <algorithm>

#include "ir/library/functions.h"

namespace sol::ir {
namespace {

// Integer keys that sort as the floats do. Both zeros get the same key, and NaN the largest.
Value sortKeys(Value x) {
  if (!isFloat(x.dtype())) return x.dtype() == DType::Bool ? cast(x, DType::I8) : x;
  const DType dtype = signedOfWidth(bytesOf(x.dtype()));
  const Value size = bitcast(abs(x), dtype);
  return select(isNan(x), constant(*x.graph, {dtype, {}}, identityOf(Op::Min, dtype)), select(less(x, 0), -size, size));
}

// A table of two dimensions, shaped to lie at `axis` of a tensor of that rank.
Value tableAt(Value table, int axis, int rank) {
  Shape shape = table.shape();
  shape.resize(rank - axis, 1);
  return reshape(table, shape);
}

}  // namespace

Value along(Value vector, int axis, int rank) {
  Shape shape(rank, 1);
  shape.at(axis) = product(vector.shape());
  return reshape(vector, shape);
}

Value withoutAxes(Value x, const Axes& axes) {
  Shape shape;
  for (int i = 0; i < x.rank(); ++i) {
    if (std::ranges::count(axes, i) == 0) shape.push_back(x.shape()[i]);
  }
  return reshape(x, shape);
}

Value concat(const std::vector<Value>& parts, int axis) {
  // A kernel has a branch for each part, so many parts are joined in rounds.
  constexpr size_t kMostParts = 32;
  if (parts.size() <= kMostParts) return parts.size() == 1 ? parts.front() : make(Op::Concat, parts, {axis});
  std::vector<Value> groups;
  for (size_t i = 0; i < parts.size(); i += kMostParts) {
    groups.push_back(concat({parts.begin() + i, parts.begin() + std::min(i + kMostParts, parts.size())}, axis));
  }
  return concat(groups, axis);
}

Value padAxis(Value x, int axis, const Size& before, const Size& size, Value filling) {
  Shape amounts(x.rank(), 0);
  Shape shape = x.shape();
  amounts.at(axis) = before;
  shape[axis] = size;
  return before == 0 && shape == x.shape() ? x : make(Op::Pad, {x, filling}, amounts, shape);
}

Value flip(Value x, int axis) {
  const Size& size = x.shape().at(axis);
  return size == 1 ? x : slice(x, axis, size - 1, size, -1);
}

Value interleave(std::vector<Value> parts, int axis) {
  Shape shape = parts.at(0).shape();
  shape.at(axis) = shape.at(axis) * std::ssize(parts);
  if (parts.size() == 1) return parts.front();
  for (Value& part : parts) part = withAxis(part, axis + 1);
  return reshape(concat(parts, axis + 1), shape);
}

Value spaced(Value x, int axis, int64_t step) {
  if (step == 1) return x;
  Shape shape = x.shape();
  shape.at(axis) = shape.at(axis) * step;
  return reshape(padAxis(withAxis(x, axis + 1), axis + 1, 0, step, number(x, 0)), shape);
}

std::vector<Value> coordinatesAlong(Value index, int axis) {
  const auto coordinate = [&](int i) { return i == axis ? index : iota(*index.graph, index.shape(), i); };
  return mapped(axesBetween(0, index.rank()), coordinate);
}

std::vector<Value> coordinatesInPlaceOf(const Shape& shape, int first, const std::vector<Value>& indices) {
  const auto rank = static_cast<int>(shape.size());
  const int end = first + static_cast<int>(indices.size());
  if (first < 0 || end > rank) fail(SOL_UNSUPPORTED, "it indexes dimensions {} to {} of {}", first, end - 1, rank);
  const Shape& inner = indices.at(0).shape();
  Shape result = shape;
  result.insert(result.erase(result.begin() + first, result.begin() + end), inner.begin(), inner.end());
  const auto resultRank = static_cast<int>(result.size());
  std::vector<Value> coordinates;
  for (int axis = 0; axis < rank; ++axis) {
    if (axis < first || axis >= end) {
      coordinates.push_back(iota(*indices[0].graph, result, axis < first ? axis : axis + resultRank - rank));
    } else {
      coordinates.push_back(broadcast(tableAt(indices[axis - first], first, resultRank), result));
    }
  }
  return coordinates;
}

Value gather(Value x, std::vector<Value> coordinates) {
  coordinates.insert(coordinates.begin(), x);
  return make(Op::Gather, coordinates);
}

Value scatter(Op op, Value x, Value updates, std::vector<Value> coordinates) {
  coordinates.insert(coordinates.begin(), {x, updates});
  return make(op, coordinates);
}

Value lookUp(Value x, int axis, Value index) { return gather(x, coordinatesInPlaceOf(x.shape(), axis, {index})); }

Value sortedPositions(Value x, int axis, bool descending, const Size& count) {
  Shape shape = x.shape();
  shape.at(axis) = count;
  return make(Op::Argsort, {descending ? ~sortKeys(x) : sortKeys(x)}, {axis}, shape);
}

Value rankedPositions(Value x, int axis, Value ranks) {
  constexpr int64_t kMostSelections = 4;  // One sort is quicker than more.
  Shape shape = x.shape();
  shape.at(axis) = ranks.shape().at(axis);
  ranks = broadcast(ranks, shape);
  if (provablyLess(shape[axis], kMostSelections + 1)) return make(Op::ArgNth, {sortKeys(x), ranks}, {axis});
  return gather(sortedPositions(x, axis, false, x.shape()[axis]), coordinatesAlong(ranks, axis));
}

Value patches(Value x, int axis, const Slide& slide, const Size& count, Value filling) {
  Graph& graph = *x.graph;
  const Value source = ramp(graph, slide.extent, 0, 2) * extent(graph, slide.dilation) +
                       ramp(graph, count, 1, 2) * extent(graph, slide.stride) - extent(graph, slide.padding);
  const Value inside = lessEqual(0, source) & less(source, extent(graph, x.shape()[axis]));
  return select(tableAt(inside, axis, x.rank() + 1), lookUp(x, axis, source), filling);
}

Value overlapAdd(Value x, int axis, const Slide& slide, const Size& size) {
  Graph& graph = *x.graph;
  const Size count = x.shape().at(axis + 1);
  if (slide.extent == slide.stride && slide.dilation == 1) {  // Nothing overlaps.
    Shape shape = x.shape();
    shape[axis + 1] = count * slide.extent;
    shape.erase(shape.begin() + axis);
    return padAxis(reshape(transpose(x, axis, axis + 1), shape), axis, slide.padding * -1, size, number(x, 0));
  }
  const Value stride = extent(graph, slide.stride);
  const Value place = ramp(graph, size, 1, 2) + extent(graph, slide.padding);
  // Without dilation, only every stride-th tap can reach a place.
  const Value tap = slide.dilation == 1 ? ramp(graph, ceilDiv(slide.extent, slide.stride), 0, 2) * stride +
                                              binary(Op::Rem, place, stride)
                                        : broadcast(ramp(graph, slide.extent, 0, 2), {slide.extent, size});
  const Value start = place - tap * extent(graph, slide.dilation);
  const Value position = start / stride;
  const Value reaches = equal(position * stride, start) & lessEqual(0, position) &
                        less(position, extent(graph, count)) & less(tap, extent(graph, slide.extent));
  const Value terms = gather(x, coordinatesInPlaceOf(x.shape(), axis, {tap, position}));
  return withoutAxes(reduce(Op::ReduceSum, select(tableAt(reaches, axis, x.rank()), terms, 0), {axis}), {axis});
}

}  // namespace sol::ir
