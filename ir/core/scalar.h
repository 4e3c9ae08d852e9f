// The meaning of the elementwise primitives, which the interpreter and constant folding share.
#pragma once

#include <array>
#include <bit>
#include <span>

#include "ir/core/op.h"
#include "sdk/dtype.h"

namespace sol::ir {

// One element. Its dtype says which field holds it; the other is zero.
struct Scalar {
  int64_t integer = 0;
  double real = 0;

  // Wrapped or rounded to `dtype`.
  static Scalar ofInteger(DType dtype, int64_t value);
  static Scalar ofReal(DType dtype, double value);

  // From and to the element's representation in memory, in the low bytes.
  static Scalar ofBits(DType dtype, uint64_t bits);
  uint64_t bits(DType dtype) const;
  std::string text(DType dtype) const;

  // By bits, so that NaN equals itself and -0 differs from 0.
  friend std::strong_ordering operator<=>(const Scalar& a, const Scalar& b) {
    if (a.integer != b.integer) return a.integer <=> b.integer;
    return std::bit_cast<uint64_t>(a.real) <=> std::bit_cast<uint64_t>(b.real);
  }
  friend bool operator==(const Scalar& a, const Scalar& b) { return (a <=> b) == 0; }
};

// Each round of Op::Hash is x = (x ^ x >> shift) * factor. The constants are those of "lowbias32", which Chris
// Wellons's search for integer hashes found.
inline constexpr std::array<std::array<uint32_t, 2>, 3> kHashRounds{{{16, 0x7feb352d}, {15, 0x846ca68b}, {16, 1}}};

// Evaluates an elementwise primitive. `from` is the dtype of the last operand, and `to` that of the result.
Scalar apply(Op op, DType from, DType to, std::span<const Scalar> operands);

// The value that Add, Mul, Max or Min starts from.
Scalar identityOf(Op combiner, DType dtype);

}  // namespace sol::ir
