// The pieces of normalisation, attention and convolution that composites, gradients and framework plugins share.
#pragma once

#include "ir/value.h"

namespace sol::ir {

Value softmaxOf(Value x, const Axes& axes);

// The reduced dimensions remain. A constant row has exactly its value for a mean, and no variance.
struct Moments {
  Value mean;
  Value variance;
};
Moments momentsOf(Value x, const Axes& axes);

// These take the operands of Op::Attention. The weights are without their factors.
Value attentionScores(const std::vector<Value>& operands);
Value attentionWeights(const std::vector<Value>& operands);
Value attentionGradient(const std::vector<Value>& operands, Value cotangent, size_t operand);

// The window's strides, dilations and padding, and then `last`.
Shape attributesOf(const Window& window, const Shape& last);
// Sums x[batch, channel, taps..., positions...] into an image of these sizes.
Value fold(Value x, const Window& window, const Shape& sizes);
// The gradient of a convolution's input, which has these sizes after batch and channel, given that of its result.
Value transposedConvolution(Value x, Value weights, const Window& window, int64_t groups, const Shape& sizes);

}  // namespace sol::ir
