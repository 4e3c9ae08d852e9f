// The text form of a graph, one statement a line:
//
//   %0 = input : f32[#0, 8]
//   %1 = parameter : f32[4, 8] order [1, 0]
//   %2 = permute %1 [1, 0] : f32[8, 4]
//   %3 = matmul %0 %2 : f32[#0, 4]
//   assume #0 - 2
//   output %3
//
// A node's regions follow its type, each in braces. A layout is left out when it is row-major. A port may end
// with "differentiable", and a node's type may be followed by "checkpoint" and a number.
#pragma once

#include <string>
#include <string_view>

#include "ir/core/graph.h"

namespace sol::ir {

std::string toText(const Graph& graph);
Graph fromText(std::string_view text);

}  // namespace sol::ir
