#pragma once

#include "ir/passes/passes.h"
#include "ir/passes/quantization/affine.h"

namespace sol::ir {

// The cheapest form of a matmul or a convolution whose weights are dequantized. Nothing if there is none but its own.
// `node` has its operands in `graph`.
std::optional<Affine> quantizedProduct(Graph& graph, const Node& node, bool hasFrozenWeights,
                                       const DeviceTraits& device);

// A matrix of dequantized bytes in groups, read from the copy that a grouped matmul by it has.
std::optional<Value> fromGroupedCopy(Value matrix);

}  // namespace sol::ir
