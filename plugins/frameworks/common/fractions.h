// Floats that are made of variable sizes, such as the height / 2.0 in an exporter's arithmetic on shapes. They stay
// symbolic as fractions, for as long as floating point gives the same results as exact arithmetic.
#pragma once

#include "plugins/frameworks/common/sizes.h"

namespace sol::frontend {

struct Fraction {
  // Nothing for a number with too many digits.
  static std::optional<Fraction> of(double real);

  // Whether a float holds it. Any other has been rounded, and can only be negated or rounded to an integer.
  bool isExact() const { return (divisor & (divisor - 1)) == 0; }

  Size numerator;
  int64_t divisor = 1;
};

// The result of an elementwise operator on floats. An integer or a truth has a divisor of 1. Nothing if it could differ
// from what floating point gives.
std::optional<Fraction> applyExactly(Sizes& sizes, Op op, DType result, std::span<const Fraction> operands);

// size * scale in float32, rounded down.
Size scaledSize(Sizes& sizes, const Size& size, float scale);

}  // namespace sol::frontend
