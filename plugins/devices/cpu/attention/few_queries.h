#pragma once

#include "plugins/devices/cpu/lowering/lowering.h"

namespace sol::cpu {

// With more queries, those of one head fill the lanes of a vector well enough.
inline constexpr int64_t kFewQueries = 12;

// Whether lowerFewQueries() can compute an Op::Attention, and reads its keys and values as whole vectors.
bool suitsFewQueries(const Site& site);
// For that, or for Op::PartialAttention.
Grid lowerFewQueries(Builder& b, const Site& site);

}  // namespace sol::cpu
