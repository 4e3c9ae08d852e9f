// How SOL chooses codes and scales. What depends only on weights and statistics ends up in a plan's prepacking stage.
#pragma once

#include <optional>

#include "ir/core/value.h"

namespace sol::ir {

// 4-bit weights have a bfloat16 scale for each so many, which makes 4.5 bits for each weight.
inline constexpr int64_t kNibbleGroup = 32;
// Rotated weights are so even that more of them can share a scale.
inline constexpr int64_t kRotatedGroup = 64;

struct Rounded {
  Value codes;
  Value scale;
};

// To i8, with the largest magnitude along `axes` at 127.
Rounded roundedToBytes(Value weights, const Axes& axes, DType ofScales = DType::F32);
// Of [outputs, groups, channels] to u8 codes with a zero point of 8. The scale has the least squared error of
// several, in which each channel of the input counts with its `importance`.
Rounded roundedToNibbles(Value weights, std::optional<Value> importance);

// The scale and the zero point with which u8 covers a range that includes 0.
struct Grid {
  Grid(Value low, Value high);

  Value scale;
  Value zero;
};

// `x` to bfloat16 and back, in fewer operators than a cast takes. It has little more error, and no bias.
Value cutToBFloat(Value x);

// Whether its operators show that no element is below 0, which is then its zero point.
bool isNonNegative(const Graph& graph, NodeId id);

// `x` rounded to u8 and back, with the grid of its own range along `axes`.
Value roundedDynamically(Value x, const Axes& axes, bool startsAtZero);

// A factor for each channel, by which the input is divided and the weights are multiplied, so that the two share the
// burden of outliers (Xiao et al., "SmoothQuant", 2023). The arguments are vectors of each channel's magnitude.
Value smoothingFactors(Value ofInput, std::optional<Value> ofWeights);

}  // namespace sol::ir
