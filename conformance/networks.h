// Builds the small networks whose gradients are tested.
#pragma once

#include <functional>

#include "ir/core/value.h"

namespace sol::ir {

using Values = std::vector<Value>;
using Formula = std::function<Values(const Values& inputs)>;

// All ports are row-major and differentiable.
Graph networkOf(DType dtype, const std::vector<Shape>& shapes, const Formula& formula);

// A copy in which every port of floats is differentiable.
Graph madeDifferentiable(const Graph& graph);

// The network and all its gradients, as a graph that wants none. Its attention saves statistics for the backward pass.
Graph withGradients(const Graph& network);

// These pad both ends alike. A convolution takes the window's extents from its weights.
Value convolve(Value x, Value weights, Window window, int64_t groups);
Value pool(Op op, Value x, const Window& window);

// Integers below `size` that jump about and repeat.
Value scattered(Graph& graph, const Shape& shape, const Size& size);

}  // namespace sol::ir
