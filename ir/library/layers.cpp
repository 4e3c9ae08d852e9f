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

std::optional<NodeId> centredIn(const Graph& graph, const Node& sum) {
  if (sum.op != Op::ReduceSum) return std::nullopt;
  const Node& square = graph[sum.operands[0]];
  if (square.op != Op::Mul || square.operands[0] != square.operands[1]) return std::nullopt;
  const Node& scaled = graph[square.operands[0]];
  if (scaled.op != Op::Mul || graph[scaled.operands[0]].op != Op::Sub) return std::nullopt;
  return graph[scaled.operands[0]].operands[0];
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

std::optional<Value> subPixelConvolution(Value x, Value weights, const Window& window, const Shape& sizes) {
  const auto spatial = static_cast<int>(sizes.size());
  const Size filters = weights.shape()[1];
  Window plain{{}, Shape(spatial, 1), Shape(spatial, 1), {}};
  Shape taps{weights.shape()[0], filters};
  Shape counts{x.shape()[0], filters * product(window.strides)};
  for (int i = 0; i < spatial; ++i) {
    const Size& stride = window.strides[i];
    const Size& padding = window.padding[i];
    if (window.dilations[i] != 1 || window.extents[i] % stride != 0 || !padding.isConstant()) return std::nullopt;
    plain.extents.push_back(window.extents[i] / stride);
    plain.padding.push_back(plain.extents[i] - 1 - padding / stride);
    taps.insert(taps.end(), {plain.extents[i], stride});
    counts.push_back(ceilDiv(sizes[i] + padding % stride, stride));
  }
  // From [channel, filter, (tap, phase)...] to [(phase..., filter), channel, tap...], with the taps reversed.
  weights = reshape(weights, taps);
  Axes order{1, 0};
  for (int i = 0; i < spatial; ++i) {
    if (plain.extents[i] != 1) weights = flip(weights, 2 + 2 * i);
    order.insert(order.begin() + i, 3 + 2 * i);
    order.push_back(2 + 2 * i);
  }
  Shape merged{counts[1], taps[0]};
  merged.insert(merged.end(), plain.extents.begin(), plain.extents.end());
  const Value phases = make(Op::Conv, {x, reshape(permute(weights, order), merged)}, attributesOf(plain, {1}), counts);

  // From [batch, phase..., filter, position...] to [batch, filter, (position, phase)...].
  Shape split = counts;
  split[1] = filters;
  split.insert(split.begin() + 1, window.strides.begin(), window.strides.end());
  Axes shuffle{0, spatial + 1};
  Shape whole{counts[0], filters};
  for (int i = 0; i < spatial; ++i) {
    shuffle.insert(shuffle.end(), {spatial + 2 + i, 1 + i});
    whole.push_back(counts[i + 2] * window.strides[i]);
  }
  Value result = reshape(permute(reshape(phases, split), shuffle), whole);
  for (int i = 0; i < spatial; ++i) result = slice(result, i + 2, window.padding[i] % window.strides[i], sizes[i]);
  return result;
}

}  // namespace sol::ir
