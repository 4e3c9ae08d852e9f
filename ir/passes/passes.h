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

// A network together with its backward pass, whose stages count from 0.
struct Derivative {
  Graph forward;
  Graph graph;  // Starts as `forward` does. The seeds follow its inputs, and the gradients its outputs.
  std::vector<Seed> seeds;
  std::vector<Gradient> gradients;
};

// For a network without branches, and with its composites whole, since those have rules of their own.
Derivative differentiate(const Graph& network);

// Which nodes the forward pass cannot compute.
std::vector<bool> dependOnSeeds(const Derivative& derivative);

// Which nodes the forward pass keeps for the backward pass, which computes all else that it needs again.
std::vector<bool> chooseSaved(const Derivative& derivative, const DeviceTraits& device);

// The forward pass and then each backward stage, as graphs of their own, with the buffer at each of their ports.
struct Stages {
  std::vector<Buffer> buffers;
  std::vector<Graph> graphs;
  std::vector<Stage> stages;
};

Stages splitStages(const Derivative& derivative, const DeviceTraits& device);

// Cuts out one kernel for each node that fuse() stores, and turns each recurrence into a loop of kernels.
Plan extractKernels(const Graph& graph, const DeviceTraits& device);
Plan extractKernels(const Graph& network, const Stages& stages, const DeviceTraits& device);

// Places the temporaries of each stage in one arena. The offsets hold for all values of the symbols.
void planMemory(Plan& plan);

// All of the above.
Plan lower(const Graph& network, const DeviceTraits& device);

}  // namespace sol::ir
