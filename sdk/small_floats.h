// The floating-point formats of 8 bits and fewer. The IR lacks them, so a program carries their codes, one per byte.
#pragma once

#include <array>
#include <string_view>

namespace sol {

struct SmallFloat {
  std::string_view name;
  int exponentBits;
  int mantissaBits;
  int bias;
  int largest;   // The code of the largest finite number.
  int nan;       // 0 if it has none. 0x80 takes the place of -0.
  int infinity;  // 0 if it has none.

  constexpr int signBit() const { return 1 << (exponentBits + mantissaBits); }
};

inline constexpr auto kSmallFloats = std::to_array<SmallFloat>({
    {"float8e4m3fn", 4, 3, 7, 0x7e, 0x7f, 0},
    {"float8e4m3fnuz", 4, 3, 8, 0x7f, 0x80, 0},
    {"float8e5m2", 5, 2, 15, 0x7b, 0x7e, 0x7c},
    {"float8e5m2fnuz", 5, 2, 16, 0x7f, 0x80, 0},
    {"float6e2m3", 2, 3, 1, 0x1f, 0, 0},
    {"float6e3m2", 3, 2, 3, 0x1f, 0, 0},
    {"float4e2m1", 2, 1, 1, 7, 0, 0},
});

// The scales of the microscaling formats, which have no sign and no zero. A code means 2^(code - 127), and 255 is NaN.
inline constexpr std::string_view kPowersOfTwo = "float8e8m0";

// The width of int4, uint4, int2 or uint2, and 0 for any other type.
constexpr int smallIntegerBits(std::string_view type) {
  return type == "int4" || type == "uint4" ? 4 : type == "int2" || type == "uint2" ? 2 : 0;
}

}  // namespace sol
