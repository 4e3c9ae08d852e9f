#include "ir/library/layers.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "ir/library/arrays.h"
#include "ir/library/functions.h"

namespace sol::ir {
namespace {

// Each phase of a strided transposed convolution is a kernel of its own.
constexpr int64_t kMostPhases = 8;

// A transposed convolution as a pointwise convolution, with an output channel for each tap, followed by col2im.
Value transposedByTaps(Value x, Value weights, const Window& window, int64_t groups, const Shape& sizes) {
  const Size inputs = weights.shape()[0];
  const Size filters = weights.shape()[1] * product(window.extents);
  Shape shape{filters * groups, inputs / groups};
  shape.resize(x.rank(), 1);
  const Value flat = reshape(swapLastAxes(reshape(weights, {groups, inputs / groups, filters})), shape);
  const Shape ones(sizes.size(), 1);
  const Value parts =
      make(Op::Conv, {x, flat}, attributesOf({ones, ones, ones, Shape(sizes.size())}, {groups}), x.shape());
  Shape split{x.shape()[0], weights.shape()[1] * groups};
  split.insert(split.end(), window.extents.begin(), window.extents.end());
  split.insert(split.end(), x.shape().begin() + 2, x.shape().end());
  return fold(reshape(parts, split), window, sizes);
}

// A transposed convolution as interleaved plain ones. A phase is the output positions with one remainder by the stride,
// and the same taps reach all of those. It recurses over the spatial dimensions: for those before `done`, `window` and
// `shape` already describe one phase.
Value transposedByPhases(Value x, Value weights, const Window& window, int64_t groups, Shape shape, size_t done) {
  if (done == window.extents.size()) {
    const bool reached = product(window.extents) != 0;
    return reached ? make(Op::Conv, {x, weights}, attributesOf(window, {groups}), shape)
                   : broadcast(number(x, 0), shape);
  }
  const auto axis = static_cast<int>(done) + 2;
  const int64_t stride = window.strides[done].constant();
  const int64_t dilation = window.dilations[done].constant();
  const int64_t step = stride / std::gcd(stride, dilation);
  const Size size = std::exchange(shape[axis], ceilDiv(shape[axis], stride));
  std::vector<Value> phases;
  for (int64_t phase = 0; phase < stride; ++phase) {
    const int64_t offset = phase + window.padding[done].constant();
    int64_t last = window.extents[done].constant() - 1;
    for (int64_t tried = 1; last >= 0 && (offset - last * dilation) % stride != 0; ++tried) {
      last = tried < stride ? last - 1 : -1;  // The remainders repeat.
    }
    Window own = window;
    own.extents[done] = last < 0 ? 0 : last / step + 1;
    own.strides[done] = 1;
    own.dilations[done] = step * dilation / stride;
    own.padding[done] = (last * dilation - offset) / stride;
    const Value taps = last < 0 ? weights : slice(weights, axis, last, own.extents[done], last == 0 ? 1 : -step);
    phases.push_back(transposedByPhases(x, taps, own, groups, shape, done + 1));
  }
  return slice(interleave(phases, axis), axis, 0, size);
}

}  // namespace

Value softmaxOf(Value x, const Axes& axes) {
  const Value weights = exp(x - reduce(Op::ReduceMax, x, axes));
  return weights / reduce(Op::ReduceSum, weights, axes);
}

Value firstAlong(Value x, const Axes& axes) {
  for (const int axis : axes) x = provablyLess(0, x.shape()[axis]) ? slice(x, axis, 0, 1) : mean(x, {axis});
  return x;
}

Moments momentsOf(Value x, const Axes& axes) { return momentsFrom(firstAlong(x, axes), x, axes); }

Moments momentsFrom(Value origin, Value x, const Axes& axes) {
  const Value offset = mean(x - origin, axes);
  const Value middle = offset + origin;
  const Value scale = select(less(kFarMean, abs(offset)), kScaleOfFarRows, number(x, 1));
  const Value centred = (x - middle) * scale;
  const Value scaled = mean(centred * centred, axes);
  return {middle, scaled / scale / scale, scale, scaled};
}

Value normalized(Value x, Value epsilon, const Axes& axes) {
  const Moments moments = momentsOf(x, axes);
  return (x - moments.mean) * moments.inverseDeviation(epsilon);
}

Value Moments::inverseDeviation(Value epsilon) const { return scale / sqrt(scaledVariance + epsilon * scale * scale); }

Value fold(Value x, const Window& window, const Shape& sizes) {
  const auto spatial = static_cast<int>(sizes.size());
  Axes order{0, 1};
  for (int i = 0; i < spatial; ++i) order.insert(order.end(), {2 + i, 2 + spatial + i});
  x = permute(x, order);
  for (int i = 0; i < spatial; ++i) x = overlapAdd(x, 2 + i, slideOf(window, i), sizes[i]);
  return x;
}

Value transposedConvolution(Value x, Value weights, const Window& window, int64_t groups, const Shape& sizes) {
  if (product(window.strides).constant() > kMostPhases || !std::ranges::all_of(window.padding, &Size::isConstant)) {
    return transposedByTaps(x, weights, window, groups, sizes);
  }
  Shape shape = weights.shape();
  shape[0] = shape[0] / groups;
  Shape grouped = shape;
  grouped.insert(grouped.begin(), groups);
  shape[0] = std::exchange(shape[1], shape[0]) * groups;
  Shape result{x.shape()[0], shape[0]};
  result.insert(result.end(), sizes.begin(), sizes.end());
  return transposedByPhases(x, reshape(transpose(reshape(weights, grouped), 1, 2), shape), window, groups, result, 0);
}

}  // namespace sol::ir
