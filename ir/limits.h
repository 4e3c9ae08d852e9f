// What a network from outside may hold. Passes may make more of it.
#pragma once

#include <cstddef>

namespace sol::ir {

inline constexpr size_t kMaxNodes = 500'000;
// Of regions inside regions.
inline constexpr size_t kMaxNesting = 8;
// Of numbers, symbols and operators in one size, when it is written out.
inline constexpr size_t kMaxSizeLength = 4096;

}  // namespace sol::ir
