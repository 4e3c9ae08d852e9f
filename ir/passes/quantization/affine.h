// A sum of scaled tensors, perhaps clamped: all that lies between a quantized layer's sums and the next layer's codes.
// Its factors, its offset and its bounds are scalars or vectors, so the arithmetic on them is done once, and an
// epilogue is left with one multiply-add for each term.
#pragma once

#include <optional>
#include <vector>

#include "ir/core/value.h"

namespace sol::ir {

struct Affine {
  struct Term {
    Value tensor;
    Value factor;
  };

  static Affine of(Value tensor) { return {{{tensor, number(tensor, 1)}}}; }

  bool isClamped() const { return low || high; }
  // These two are only for one that is not clamped.
  Affine plus(const Affine& other) const;
  Affine times(Value factor) const;

  Value value() const;
  // As Op::Quantize of value(), except near halves.
  Value quantized(Value scale, Value zero) const;

  std::vector<Term> terms;
  std::optional<Value> offset;
  std::optional<Value> low;
  std::optional<Value> high;  // It is applied last.
};

}  // namespace sol::ir
