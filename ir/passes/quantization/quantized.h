// A dequantized tensor, taken apart again.
#pragma once

#include <optional>

#include "ir/core/value.h"

namespace sol::ir {

// The operand of an elementwise node, without the broadcast that gave it that node's shape.
Value unbroadcast(Value x);

// Of a gather that picksWholeMatrices(): the number of each matrix that it picks.
Value choicesOf(Value picked);

struct Quantized {
  // Nothing unless `x` is a Dequantize or a cast of bytes, seen through views that its scales can follow.
  static std::optional<Quantized> of(Value x);

  bool hasBytes() const { return bytesOf(codes.dtype()) == 1; }
  // Whether no axis but these has more than one scale.
  bool variesOnlyAlong(const Axes& axes) const;
  bool hasGroups() const { return product(groups) != 1; }

  Value codes;
  // Both have one shape, of the codes' rank.
  Value scale;
  Value zero;
  Shape groups;  // Along each axis with several scales, how many consecutive codes share one. Elsewhere 1.
  int bits;      // As Dequantize's attribute, or 0.
};

}  // namespace sol::ir
