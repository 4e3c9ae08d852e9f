// Integer arithmetic on sizes, with one meaning for the compiler and for the executor.
#pragma once

#include <cstdint>

#include "sdk/error.h"

namespace sol {

inline int64_t checkedAdd(int64_t a, int64_t b) {
  int64_t sum = 0;
  if (__builtin_add_overflow(a, b, &sum)) fail(SOL_UNSUPPORTED, "the size {} + {} overflows 64 bits", a, b);
  return sum;
}

inline int64_t checkedMul(int64_t a, int64_t b) {
  int64_t product = 0;
  if (__builtin_mul_overflow(a, b, &product)) fail(SOL_UNSUPPORTED, "the size {} * {} overflows 64 bits", a, b);
  return product;
}

// Division that rounds down. Only an empty tensor divides by zero, so any result would do; it returns `a`.
inline int64_t floorQuotient(int64_t a, int64_t b) {
  if (b == 0) return a;
  if (b == -1) return checkedMul(a, -1);
  return a / b - (a % b != 0 && (a < 0) != (b < 0) ? 1 : 0);
}

}  // namespace sol
