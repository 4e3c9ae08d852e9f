// The kernel that compares two results on their device, so that a trial downloads one number for each row of them.
//
// Its one size is the number of rows. Its operands are the floats a and b, a float32 k, and the float32 result, which
// is each row's largest |a - k b|. Elements for which that is not finite count as 0 if they are alike or k is 0, and
// otherwise as infinity. So k = 0 gives the largest finite magnitude.
#pragma once

#include <cstdint>

namespace sol::timing {

inline constexpr int64_t kComparedRow = 4096;
inline constexpr uint64_t kLeastComparedBytes = 1U << 20U;  // A smaller result is quicker to download.

}  // namespace sol::timing
