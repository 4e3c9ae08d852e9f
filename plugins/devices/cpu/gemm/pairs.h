// Pairs of bfloat16 numbers from consecutive channels, for the dot-product instructions of AVX-512 and NEON. A pair is
// carried in the bits of one float32, so the code that packs and loads float32 moves pairs too.
#pragma once

#include "plugins/devices/cpu/gemm/contraction.h"

namespace sol::cpu {

// Whether a contraction can multiply two channels at once.
bool multipliesPairs(const Contraction& contraction, const Machine& machine);

// Makes a pair of two bfloat16 numbers that have been widened to float32.
Value pairOf(Value even, Value odd);

// Where a pair lies in an array of pairs, given where its first number does.
ir::loop::Address inPairs(ir::loop::Address even);
// The same, or nothing unless the two are adjacent bfloat16 numbers that start at an even offset.
std::optional<ir::loop::Address> pairAddress(const std::optional<ir::loop::Address>& even,
                                             const std::optional<ir::loop::Address>& odd);

// Adds both products of two pairs to a sum.
using MultiplyAdd = Value (*)(Value, Value, Value);
MultiplyAdd pairMultiplier(const Isa& isa);

}  // namespace sol::cpu
