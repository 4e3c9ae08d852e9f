// A graph as the Cap'n Proto bytes that cross process and plugin boundaries.
#pragma once

#include <string>
#include <string_view>

#include "ir/graph.h"

namespace sol::ir {

std::string toBytes(const Graph& graph);

// Verifies every node as it reads.
Graph fromBytes(std::string_view bytes);

// For bytes that anybody may have written: the network, if it is whole and within ir/limits.h. Its bytes are the
// same for graphs that differ only in dead nodes, or in the order in which their nodes were added.
Graph checkedNetwork(std::string_view bytes, size_t maxNodes);

}  // namespace sol::ir
