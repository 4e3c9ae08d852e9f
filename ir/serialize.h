// A graph as the Cap'n Proto bytes that cross process and plugin boundaries.
#pragma once

#include <string>
#include <string_view>

#include "ir/graph.h"

namespace sol::ir {

std::string toBytes(const Graph& graph);

// Verifies every node as it reads.
Graph fromBytes(std::string_view bytes);

}  // namespace sol::ir
