// A graph as the Cap'n Proto bytes that cross process and plugin boundaries.
#pragma once

#include <string>
#include <string_view>

#include "ir/core/graph.h"

namespace sol::ir {

std::string toBytes(const Graph& graph);

// Verifies every node as it reads. If the bytes hold a framework plugin's refusals instead of a network, it throws
// those, and so does checkedNetwork().
Graph fromBytes(std::string_view bytes);

// Reads a network from untrusted bytes, and fails unless it is valid and within ir/core/limits.h. The result is
// canonical: it is the same for graphs that differ only in dead nodes, or in the order of their nodes.
Graph checkedNetwork(std::string_view bytes, size_t maxNodes);

}  // namespace sol::ir
