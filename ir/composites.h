#pragma once

#include "ir/graph.h"

namespace sol::ir {

// Adds the primitives that define a composite node, whose operands are in `graph`.
NodeId expandComposite(Graph& graph, const Node& node);

}  // namespace sol::ir
