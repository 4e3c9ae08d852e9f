// The pieces of softmax, normalisation and convolution that composites, gradients and framework plugins share.
#pragma once

#include "ir/core/value.h"

namespace sol::ir {

inline Value swapLastAxes(Value x) { return transpose(x, x.rank() - 2, x.rank() - 1); }

Value softmaxOf(Value x, const Axes& axes);

// The first element along the axes, which remain with size 1. Along an axis that may be empty, it takes the mean.
Value firstAlong(Value x, const Axes& axes);

// Mean and variance, with the reduced dimensions kept. For a constant row they are exactly its value and 0.
struct Moments {
  Value mean;
  Value variance;
  // The variance is scaledVariance / scale^2. The scale is 1, unless the squares of float32 could overflow.
  Value scale;
  Value scaledVariance;

  Value inverseDeviation(Value epsilon) const;
};
// A row whose mean lies more than kFarMean from its first element is scaled by kScaleOfFarRows before it is squared.
inline constexpr double kFarMean = 0x1p30;
inline constexpr double kScaleOfFarRows = 0x1p-64;
Moments momentsOf(Value x, const Axes& axes);
// The same, measured from `origin`, which is one element of each row.
Moments momentsFrom(Value origin, Value x, const Axes& axes);
// The x of a sum of ((x - mean) * scale)^2, if the node is such a sum.
std::optional<NodeId> centredIn(const Graph& graph, const Node& sum);
// Op::Normalize in primitives, so that its gradient can reuse the intermediate results.
Value normalized(Value x, Value epsilon, const Axes& axes);

// col2im: sums x[batch, channel, taps..., positions...] into an image of these sizes.
Value fold(Value x, const Window& window, const Shape& sizes);
// The gradient of a convolution's input, which has these sizes after batch and channel, given that of its result.
Value transposedConvolution(Value x, Value weights, const Window& window, int64_t groups, const Shape& sizes);
// The same as one convolution, with filters for each phase of the stride, and a pixel shuffle. In channels-last layout,
// that reads the input once and fills more vector lanes. Nothing unless all phases have equally many taps.
std::optional<Value> subPixelConvolution(Value x, Value weights, const Window& window, const Shape& sizes);

}  // namespace sol::ir
