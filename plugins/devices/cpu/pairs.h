// Two bfloat16 numbers of consecutive channels, carried in the bits of one float32 so that all else can move them as it
// moves those.
#pragma once

#include "plugins/devices/cpu/product.h"

namespace sol::cpu {

// Whether a product can multiply two channels at once.
bool multipliesPairs(const Product& product, const Machine& machine);

// Of two widened numbers.
Value pairOf(Value even, Value odd);

// Where a pair lies in an array of pairs, given where its first number does.
ir::loop::Address inPairs(ir::loop::Address even);
// The same, or nothing unless the numbers are such neighbours.
std::optional<ir::loop::Address> pairAddress(const std::optional<ir::loop::Address>& even,
                                             const std::optional<ir::loop::Address>& odd);

// Adds both products of two pairs to a sum.
using MultiplyAdd = Value (*)(Value, Value, Value);
MultiplyAdd pairMultiplier(const Isa& isa);

}  // namespace sol::cpu
