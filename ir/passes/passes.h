// One pass a file. pipeline.cpp gives their order.
#pragma once

#include <set>

#include "ir/plan.h"

namespace sol::ir {

// All that steers the passes.
struct DeviceTraits {
  std::set<Op> composites;
  bool featureMajor = false;
  int fusionLimit = 1;
};

// Expands every composite but those in `kept`.
Graph decompose(const Graph& graph, const std::set<Op>& kept);

// Turns each branch into a selection between both results. Regions are pure and cannot fail, so this is exact.
Graph flattenBranches(const Graph& graph);

Graph foldConstants(const Graph& graph);

// Only rewrites that are exact under IEEE rules.
Graph simplify(const Graph& graph);

// Also puts the nodes in canonical order: depth first from the checks, so that those run early, then from the outputs.
Graph removeDeadCode(const Graph& graph);

// The layout that each node gets if it is written to memory.
std::vector<Axes> chooseLayouts(const Graph& graph, const DeviceTraits& device);

// Which nodes are written to memory. Each other node is computed inside the kernels that need it.
std::vector<bool> fuse(const Graph& graph, const DeviceTraits& device);

// Cuts out one kernel for each node that fuse() stores, and turns each recurrence into a loop of kernels.
Plan extractKernels(const Graph& graph, const DeviceTraits& device);

// Places the temporaries in one arena. The offsets hold for all values of the symbols.
void planMemory(Plan& plan);

// All of the above.
Plan lower(const Graph& network, const DeviceTraits& device);

}  // namespace sol::ir
