// Limits on a network from an untrusted source. The passes may grow a graph beyond them.
#pragma once

#include <cstddef>

namespace sol::ir {

inline constexpr size_t kMaxNodes = 500'000;
// How deeply regions may be nested.
inline constexpr size_t kMaxNesting = 8;
// The most numbers, symbols and operators in the formula of one size.
inline constexpr size_t kMaxSizeLength = 4096;

}  // namespace sol::ir
