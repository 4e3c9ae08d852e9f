// The pieces of normalisation, attention and convolution that composites, gradients and framework plugins share.
#pragma once

#include "ir/value.h"

namespace sol::ir {

Value softmaxOf(Value x, const Axes& axes);

// The first element along the axes, or along one that may be empty, the mean. The dimensions remain.
Value firstAlong(Value x, const Axes& axes);

// The reduced dimensions remain. A constant row has exactly its value for a mean, and no variance.
struct Moments {
  Value mean;
  Value variance;
  // The variance is scaledVariance / scale^2. The scale is 1, unless the squares of float32 could overflow.
  Value scale;
  Value scaledVariance;

  Value inverseDeviation(Value epsilon) const;
};
// The scale for a row whose mean lies this far from its first element.
inline constexpr double kFarMean = 0x1p30;
inline constexpr double kScaleOfFarRows = 0x1p-64;
Moments momentsOf(Value x, const Axes& axes);

enum class AttentionKind : uint8_t {
  Plain,    // A query whose scores are all -inf yields zeros.
  Softmax,  // Such a query yields NaN, as it does in a softmax.
  // As Plain, but query i sees only the keys up to i, whatever the others' scores are. A kernel need not read the
  // values that a query does not see.
  Causal,
};
AttentionKind attentionKind(const Node& node);
Shape attributesOf(AttentionKind kind);

// These take the operands of Op::Attention. The weights are without their factors.
Value attentionWeights(const std::vector<Value>& operands, AttentionKind kind);
Value attentionGradient(const std::vector<Value>& operands, AttentionKind kind, Value cotangent, size_t operand);

// The window's strides, dilations and padding, and then `last`.
Shape attributesOf(const Window& window, const Shape& last);
// Sums x[batch, channel, taps..., positions...] into an image of these sizes.
Value fold(Value x, const Window& window, const Shape& sizes);
// The gradient of a convolution's input, which has these sizes after batch and channel, given that of its result.
Value transposedConvolution(Value x, Value weights, const Window& window, int64_t groups, const Shape& sizes);

}  // namespace sol::ir
