#include "plugins/frameworks/pytorch/operators/windows.h"
#include "plugins/frameworks/pytorch/table.h"

namespace sol::pytorch {
namespace {

Value pool(Op op, Value x, const ir::Window& window, const Shape& shape) {
  return make(op, {x}, attributesOf(window, window.extents), shape);
}

ir::Window poolWindow(Call& c, int spatial) {
  const Shape extents = c.perDimension("kernel_size", spatial, 1);
  const bool strided = c.has("stride") && !c.list("stride").empty();
  return {extents, strided ? c.perDimension("stride", spatial, 1) : extents, c.perDimension("dilation", spatial, 1),
          c.perDimension("padding", spatial, 0)};
}

Value maxPool(Call& c, int spatial) {
  return batched(c.tensor(), spatial, [&](Value x) {
    const ir::Window window = poolWindow(c, spatial);
    return pool(Op::PoolMax, x, window, windowedShape(c, x, window, c.flag("ceil_mode")));
  });
}

Value averagePool(Call& c, int spatial) {
  return batched(c.tensor(), spatial, [&](Value x) {
    ir::Window window = poolWindow(c, spatial);
    const Shape shape = windowedShape(c, x, window, c.flag("ceil_mode"));
    // In three dimensions, PyTorch does not let padding make room for the window.
    for (int i = 0; spatial == 3 && i < spatial; ++i) c.graph.assume(x.shape()[i + 2] - window.extents[i]);
    const Value sum = pool(Op::PoolSum, x, window, shape);
    const bool countsPadding = c.flag("count_include_pad", true);
    if (c.has("divisor_override") || (countsPadding && !c.flag("ceil_mode"))) {
      return sum / c.count(c.size("divisor_override", product(window.extents)));
    }
    // Windows at the edges are smaller: count their elements by pooling ones.
    Shape counted{1, 1};
    for (int i = 0; i < spatial; ++i) counted.push_back(x.shape()[i + 2] + window.padding[i] * (countsPadding ? 2 : 0));
    if (countsPadding) window.padding = Shape(spatial, 0);
    return sum / pool(Op::PoolSum, broadcast(number(x, 1), counted), window, shape);
  });
}

// Splits one dimension into a window's taps and its positions, with the filling where a tap lies outside.
using Split = std::function<Value(Value x, int axis, int number, Value filling)>;

// The largest element of each window, and where it lies in its plane: the first one, or the last NaN.
Results largestOf(Call& c, int spatial, const Split& split) {
  Value x = c.tensor();
  const int first = x.rank() - spatial;
  Shape plane = x.shape();
  std::fill_n(plane.begin(), first, 1);
  Value places = reshape(ramp(c.graph, product(plane)), plane);
  const Value nowhere = extent(c.graph, kMaxElements);
  Axes taps;
  for (int i = 0; i < spatial; ++i) {
    taps.push_back(first + 2 * i);
    x = split(x, taps.back(), i, constant(c.graph, {x.dtype(), {}}, identityOf(Op::Max, x.dtype())));
    places = split(places, taps.back(), i, nowhere);
  }
  const Value largest = reduce(Op::ReduceMax, x, taps);
  const Value place = select(isNan(largest), reduce(Op::ReduceMax, select(isNan(x), places, 0), taps),
                             reduce(Op::ReduceMin, select(equal(x, largest), places, nowhere), taps));
  const Value chosen = reduce(Op::ReduceSum, select(equal(places, place), x, 0), taps);
  return {withoutAxes(customGradient(largest, chosen), taps), withoutAxes(place, taps)};
}

Results maxPoolWithPlaces(Call& c, int spatial) {
  const Value largest = maxPool(c, spatial);
  const ir::Window window = poolWindow(c, spatial);
  const auto split = [&](Value x, int axis, int i, Value filling) {
    return patches(x, axis, slideOf(window, i), largest.shape()[largest.rank() - spatial + i], filling);
  };
  const Value places = largestOf(c, spatial, split)[1];
  // A dilated window can step over a whole small image, and then has no place to report.
  if (product(window.dilations) != 1) c.check(less(places, extent(c.graph, kMaxElements)));
  return {largest, places};
}

// Bin i of an adaptive pool reaches from i / bins to (i + 1) / bins of the dimension, rounded outwards.
struct Bins {
  Bins(Call& c, const Size& size, const Size& count) : size(size), count(count) { c.graph.assume(count - 1); }

  Value edge(ir::Graph& graph, bool far) const {
    const Value bins = extent(graph, count);
    const Value scaled = (ramp(graph, count) + (far ? 1 : 0)) * extent(graph, size);
    return (far ? scaled + bins - 1 : scaled) / bins;
  }

  Value split(Value x, int axis, Value filling) const {
    Shape shape = x.shape();
    shape[axis] = size / count;
    shape.insert(shape.begin() + axis, count);
    if (size / count * count == size) return transpose(reshape(x, shape), axis, axis + 1);
    const Value source = edge(*x.graph, false) + ramp(*x.graph, ceilDiv(size, count) + 1, 0, 2);
    Shape table = source.shape();
    table.resize(x.rank() + 1 - axis, 1);
    return select(reshape(less(source, edge(*x.graph, true)), table), lookUp(x, axis, source), filling);
  }

  Size size;
  Size count;
};

Size binCount(Call& c, int i) {
  const Shape wanted = c.shape("output_size");
  return wanted.at(wanted.size() == 1 ? 0 : i);
}

Value adaptiveAverage(Call& c, int spatial) {
  Value x = c.tensor();
  if (product(c.shape("output_size")) == 1) return mean(x, ir::axesBetween(x.rank() - spatial, x.rank()));
  for (int i = 0; i < spatial; ++i) {
    const int axis = x.rank() - spatial + i;
    const Bins bins(c, x.shape().at(axis), binCount(c, i));
    if (bins.count == bins.size) continue;
    const Value sums = take(reduce(Op::ReduceSum, bins.split(x, axis, number(x, 0)), {axis}), axis, 0);
    x = sums / along(cast(bins.edge(c.graph, true) - bins.edge(c.graph, false), c.dtype), axis, x.rank());
  }
  return x;
}

Results adaptiveMax(Call& c, int spatial) {
  return largestOf(c, spatial, [&](Value x, int axis, int i, Value filling) {
    return Bins(c, x.shape().at(axis), binCount(c, i)).split(x, axis, filling);
  });
}

}  // namespace

void addPools(Operators& table) {
  for (const int spatial : {1, 2, 3}) {
    table.define(fmt::format("max_pool{}d", spatial), [=](Call& c) { return maxPool(c, spatial); });
    table.define(fmt::format("max_pool{}d_with_indices", spatial),
                 [=](Call& c) { return maxPoolWithPlaces(c, spatial); });
    table.define(fmt::format("avg_pool{}d", spatial), [=](Call& c) { return averagePool(c, spatial); });
    table.define(fmt::format("adaptive_avg_pool{0}d _adaptive_avg_pool{0}d", spatial),
                 [=](Call& c) { return adaptiveAverage(c, spatial); });
    table.define(fmt::format("adaptive_max_pool{}d", spatial), [=](Call& c) { return adaptiveMax(c, spatial); });
  }
}

}  // namespace sol::pytorch
