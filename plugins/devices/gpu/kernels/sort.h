#pragma once

#include "plugins/devices/gpu/lowering/lowering.h"

namespace sol::gpu {

using SortKey = std::function<Value(Builder& b, const Size& line, const Size& position)>;

// Adds the programs of a stable sort of each of `count` lines. The array, at the start of the scratch memory, then has
// each line's positions in ascending order of their keys, as i32. Its second half is free again.
Array addSort(Lowering& out, const Size& count, const Size& length, const SortKey& keyOf);

}  // namespace sol::gpu
