// A library takes each operand as a strided view of a tensor in memory.
#pragma once

#include "ir/passes/passes.h"

namespace sol::ir {

// All count elements. The stride of a dimension of size 1 is arbitrary.
struct Strided {
  NodeId base;
  Size offset;
  Shape strides;
};

// The node that `id` is a view of, or the first on the way there that `stops` accepts.
NodeId baseOf(const Graph& graph, NodeId id, const std::function<bool(NodeId)>& stops = {});

Strided denseView(const Graph& graph, NodeId id, const Axes& order);

// An operand of a call, as a view of `base` in that layout. Nothing if the library would have to copy such a view.
std::optional<Strided> viewForLibrary(const Graph& graph, const Node& call, size_t operand, NodeId base,
                                      const Axes& order);
// A layout in which the library takes the operand as it is.
Axes layoutForLibrary(const Graph& graph, const Node& call, size_t operand);

}  // namespace sol::ir
