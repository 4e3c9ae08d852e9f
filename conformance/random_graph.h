#pragma once

#include "ir/interpreter/interpreter.h"

namespace sol::ir {

// A small network with odd sizes, random layouts and the symbols #0 and #1, whose results are numerically tame.
// One seed in five computes in float64.
Graph randomGraph(unsigned seed);

std::vector<Tensor> randomInputs(const Graph& graph, std::span<const int64_t> symbols, unsigned seed);

using Outputs = std::optional<std::vector<Tensor>>;

// Empty if each float is within `tolerance` of its output's largest magnitude, or of 1, and all else is equal.
std::string difference(const Outputs& got, const Outputs& wanted, double tolerance);

}  // namespace sol::ir
