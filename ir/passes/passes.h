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
  int featureBlock = 0;  // As in device.capnp. It takes precedence over `featureMajor`.
  bool pairsBFloat = false;
  int imageWidth = 0;
  int imageHeight = 0;
};

// As in protocol.capnp. An operator in neither set keeps float32.
struct Precision {
  DType dtype = DType::F32;
  std::set<Op> always;
  std::set<Op> follow;
  std::map<Op, DType> accumulators;
};

enum class Layouts : uint8_t {
  Chosen,
  Other,     // Lanes over pixels where lanes over features look better, and the reverse. For the tuner.
  RowMajor,  // Whatever the device likes.
};

// What the caller asks for beyond the network.
struct LoweringOptions {
  std::set<int> frozen;  // As in CompileOptions. A network with gradients takes no notice.
  Precision precision;
  Layouts layouts = Layouts::Chosen;
  bool images = true;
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

// Multiplies the tensor that a matrix was flattened from, so that what follows the product can be its epilogue.
Graph unflattenProducts(const Graph& graph);

// Turns attention that is written out as two products and a softmax into one operator. Rounding changes.
Graph recognizeAttention(const Graph& graph);

// Rounds operands and results to 16 bits, for a graph with its composites whole. Outputs keep their dtype.
Graph lowerPrecision(const Graph& graph, const Precision& precision, const DeviceTraits& device);

// Which nodes have the same value in every call, given that those inputs do.
std::vector<bool> frozenNodes(const Graph& graph, const std::set<int>& frozen);

// Moves frozen factors for each feature, as batch norm has them, into a contraction's frozen weights. Rounding changes.
Graph foldScales(const Graph& graph, const std::set<int>& frozen);

// Has contractions read their frozen weights from a copy in blocks of features.
Graph packWeights(const Graph& graph, const std::set<int>& frozen, const DeviceTraits& device);

// Whether a network's features are numerous enough to fill vectors of `block`.
bool suitsFeatureLanes(const Graph& graph, int block);

// The layout that each node gets if it is written to memory.
std::vector<Axes> chooseLayouts(const Graph& graph, const DeviceTraits& device);

// Which nodes are written to memory. Each other node is computed inside the kernels that need it.
std::vector<bool> fuse(const Graph& graph, const DeviceTraits& device, const std::set<int>& frozen = {});

// A network together with its backward pass, whose stages count from 0.
struct Derivative {
  Graph forward;
  Graph graph;  // Starts as `forward` does. The seeds follow its inputs, and the gradients its outputs.
  std::vector<Seed> seeds;
  std::vector<Gradient> gradients;
  // For each stage: the outputs whose gradients reach all of it. It need not run in a pass that has none of those.
  std::vector<std::set<int>> sources;
  // For each stage: what it computes for stages with other sources, which must not read its weights in its place.
  std::vector<std::vector<NodeId>> handedOn;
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
Plan extractKernels(const Graph& graph, const DeviceTraits& device, const std::set<int>& frozen = {});
Plan extractKernels(const Graph& network, const Stages& stages, const DeviceTraits& device);

// Has convolutions and pools read their pictures from images. The kernel that makes such a picture writes it there if
// it can, and otherwise a copy is put in. Only for a plan without gradients and loops.
void placeInImages(Plan& plan, const DeviceTraits& device);

// Places the temporaries of each stage in one arena, or in images. The offsets hold for all values of the symbols.
void planMemory(Plan& plan);

// All of the above.
Plan lower(const Graph& network, DeviceTraits device, const LoweringOptions& options = {});

}  // namespace sol::ir
