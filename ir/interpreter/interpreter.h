// The reference interpreter: the oracle that passes and devices are tested against. No user's model runs here.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "ir/core/graph.h"

namespace sol::ir {

// Row-major, whatever layout a port asks for.
struct Tensor {
  std::vector<int64_t> shape;
  std::vector<Scalar> elements;
};

// The outputs, or nothing if an assumption or a check fails.
std::optional<std::vector<Tensor>> interpret(const Graph& graph, std::span<const Tensor> inputs,
                                             std::span<const int64_t> symbols);

}  // namespace sol::ir
