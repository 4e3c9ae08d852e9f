// Graphs in words, for people.
#pragma once

#include "ir/graph.h"

namespace sol::worker {

// Without the parameters.
std::vector<std::string> portLines(const ir::Graph& graph, const std::vector<ir::Port>& ports);

// Those that do a kernel's work.
std::string operatorsOf(const ir::Graph& kernel);

// The number of nodes, and then some words. The more of those two networks share, the more alike they are.
std::string sketchOf(const ir::Graph& network);

// The first few, each like "input 0: float32 → bfloat16".
std::vector<std::string> differences(const ir::Graph& before, const ir::Graph& after);

}  // namespace sol::worker
