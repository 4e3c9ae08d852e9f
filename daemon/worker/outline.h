// Human-readable summaries and comparisons of graphs.
#pragma once

#include "ir/core/graph.h"

namespace sol::worker {

// A line with the dtype and shape of each port that is not a parameter.
std::vector<std::string> portLines(const ir::Graph& graph, const std::vector<ir::Port>& ports);

// The names of a kernel's operators, without leaves and views.
std::string operatorsOf(const ir::Graph& kernel);

// A fingerprint: the node count, and then some hashes. The more hashes two networks share, the more alike they are.
std::string sketchOf(const ir::Graph& network);

// The first few differences, each like "input 0: float32 → bfloat16".
std::vector<std::string> differences(const ir::Graph& before, const ir::Graph& after);

}  // namespace sol::worker
