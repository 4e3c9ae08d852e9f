#pragma once

#include "ir/passes/passes.h"
#include "ir/passes/quantization/affine.h"

namespace sol::ir {

// The cheapest form of a matmul or a convolution whose weights are dequantized. Nothing if there is none but its own.
// `node` has its operands in `graph`.
std::optional<Affine> quantizedProduct(Graph& graph, const Node& node, bool hasFrozenWeights,
                                       const DeviceTraits& device);

}  // namespace sol::ir
