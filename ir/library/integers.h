// Quantized arithmetic, for framework plugins and passes. A *code* is a small integer that stands for the float
// (code - zero point) * scale. Scales and zero points broadcast against their codes.
#pragma once

#include <optional>

#include "ir/core/value.h"

namespace sol::ir {

// The rows of Op::Calibrated's table, which has a column for each of the layer's input channels.
enum Statistic : uint8_t { kLowest, kHighest, kMean, kMeanSquare, kStatistics };

// To add it rounds a float32 of ordinary size to a whole number, which is then in the low bits of the sum.
inline constexpr double kRounder = 0x1.8p23;
// The u8 for a number that has had kRounder added.
Value saturatedByte(Value sum);

inline Value multiplyAdd(Value a, Value b, Value c) { return elementwise(Op::MultiplyAdd, {a, b, c}); }

// The same bytes as u8 or as i8, with 128 added or subtracted as needed. To convert back undoes the conversion.
Value asUnsigned(Value bytes);
Value asSigned(Value bytes);
// The value of all elements, if it is a constant or a view of one.
std::optional<Scalar> constantIn(Value x);
inline bool isZeroConstant(Value x) { return constantIn(x) == Scalar(); }

// The codes have the zero point's dtype, which is u8 or i8.
Value quantize(Value x, Value scale, Value zero);
// With `bits` of 4, the caller promises that codes and zero points fit them.
Value dequantize(Value codes, std::optional<Value> scale, std::optional<Value> zero, int bits = 0);
// To float32, as a prologue.
inline Value converted(Value codes) { return dequantize(codes, std::nullopt, std::nullopt); }

// Each element `count` times along `axis`.
Value repeated(Value x, int axis, const Size& count);
// With scales and zero points of the codes' rank, and one of each for `group` codes along `axis`. The last group may be
// short.
Value dequantizeGroups(Value codes, Value scale, std::optional<Value> zero, int axis, int64_t group, int bits = 0);
// The Hadamard transform of each `group` elements of the last axis, which that must divide. It spreads an outlier over
// its group, and changes no product of two rotated vectors (Ashkboos et al., "QuaRot", 2024).
Value rotatedInGroups(Value x, int64_t group);
// `x` rounded to i8 and back, with a scale for each `group` elements of its last axis, which that must divide.
Value roundedInGroups(Value x, int64_t group);

// nibbleShift() of 0 to 7 as i32, along `axis` of a tensor of that rank.
Value nibbleShifts(Graph& graph, int axis, int rank);
// The reverse of Op::Unpack, for codes from 0 to 15. Eight must divide their number.
Value packedNibbles(Value codes, int axis);

// The lowest and the highest element along `axes`, which remain with size 1. The range includes 0.
std::pair<Value, Value> rangeOf(Value x, const Axes& axes);

// Codes of u8 or i8, less a zero point of the same dtype that is the same for all terms of a sum.
struct Centred {
  Value codes;
  std::optional<Value> zero;
};
// As Op::Matmul, with exact sums in i32.
Value integerMatmul(Centred a, Centred b);
// As Op::Conv with these attributes, and exact too. The weights' zero point has their rank, or is a scalar. The sums
// of a depthwise convolution are float32, which is the faster way to compute them, and those of any other are i32.
Value integerConvolution(Centred x, Centred weights, const Shape& attributes, const Shape& shape);

}  // namespace sol::ir
