// The passes that lower a network to a plan. Each has its own file, and pipeline.cpp gives their order.
#pragma once

#include "ir/core/value.h"
#include "ir/plan/plan.h"

namespace sol::ir {

// All that the passes know about a device. device.capnp describes the fields, as parts of Description and Device.
struct DeviceTraits {
  std::set<Op> composites;
  bool channelsFirst = false;
  int fusionLimit = 1;
  int channelBlock = 0;  // Description.featureBlock. It takes precedence over `channelsFirst`.
  bool pairsBFloat = false;
  int textureWidth = 0;
  int textureHeight = 0;
  int mostOutputs = 1;
  bool writesInPlace = false;
  int rowsOfGroup = 0;
  bool boundsAttention = false;
  // The device's own `channelBlock`, which the bodies of loops keep when the rest of a network is channels-first.
  int loopBlock = 0;
  bool simt = false;
  bool chains = false;
};

// What a plan with quantized weights is for. protocol.capnp describes each.
enum class Purpose : uint8_t { Run, Plain, Errors, Ranges, Export, Import };

// As in protocol.capnp. An operator in neither set keeps float32.
struct Precision {
  DType dtype = DType::F32;
  std::set<Op> always;
  std::set<Op> follow;
  std::map<Op, DType> accumulators;
  int weightBits = 0;  // 8 or 4 to quantize the frozen weights of the operators in `always`.
  Purpose purpose = Purpose::Run;
};

enum class Layouts : uint8_t {
  Chosen,
  Other,     // Channels-first where the heuristic chooses channels-last, and the reverse. For the tuner.
  RowMajor,  // Ignores the layout that the device prefers.
};

// What the caller asks for beyond the network.
struct LoweringOptions {
  std::set<int> frozen;  // The inputs that have the same value in every call. Ignored for training.
  Precision precision;
  Layouts layouts = Layouts::Chosen;
  bool textures = true;
};

// Expands every composite but those in `kept`.
Graph decompose(const Graph& graph, const std::set<Op>& kept);

// Turns a branch whose regions are cheap and cannot fail into selections between their results.
Graph flattenBranches(const Graph& graph);

// Drops the results, states and operands of scans that nothing needs.
Graph pruneScans(const Graph& graph);

// Moves out of loops what is the same in each step. From a scan it also moves the matmuls that read only rows, such as
// a recurrent layer's input projection, and makes each one large matmul.
Graph hoistFromLoops(const Graph& graph);

// Makes the matmuls of loops read their weights from a copy that is packed once, before the loop.
Graph packLoopWeights(const Graph& graph, const DeviceTraits& device);

// Chooses which updates are done in place, and decomposes the others. A long stack of tensors becomes updates too.
Graph chooseUpdates(const Graph& graph, const DeviceTraits& device, const std::set<int>& frozen = {});

// Gives attention with a mask the bounds of each query's keys. It also lets the heads that share their keys decode
// together, as if they were the queries of one head, and cuts the many keys of a few queries into parts.
Graph structureAttention(const Graph& graph, const DeviceTraits& device);

Graph foldConstants(const Graph& graph);

// Algebraic simplification, with only the rewrites that are exact under IEEE rules.
Graph simplify(const Graph& graph);

// Also puts the nodes in canonical order: depth first from the checks, so that those run early, then from the outputs.
Graph removeDeadCode(const Graph& graph);

// Moves a reshape that restores a matmul's leading dimensions to its input, so that what follows can be its epilogue.
Graph unflattenMatmuls(const Graph& graph);

// Moves the permutation of a matmul's result behind the elementwise operators that follow, so that those can be its
// epilogue.
Graph sinkPermutes(const Graph& graph);

// Splits a sum over a convolution's large images into the sums of their rows, which a chain can compute, and the total
// of those. Rounding changes.
Graph sumRowsFirst(const Graph& graph);

// Cuts the long K of a matmul with a small result into parts, which threads can divide. Rounding changes.
Graph splitK(const Graph& graph);

// The next four are for a SIMT device, on which a pass over memory costs more than any arithmetic in it.
//
// Moves reshapes and permutations behind casts and sums, so that those have the shape of what they read, and can join
// its kernel.
Graph sinkViews(const Graph& graph);
// Takes the gradient of a 16-bit ReLU from its result, which the next layer saves anyway.
Graph saveReluResults(const Graph& graph);
// Lets what computes a norm's rows join its kernel.
Graph centreOnMaxima(const Graph& graph);
// Finds the variances of columns, such as batch norm's, in the same pass as their means.
Graph fuseVariances(const Graph& graph, const DeviceTraits& device);
// Has a library's matmul write float32 if all that happens to its result is to be widened and returned.
Graph widenLibraryResults(const Graph& graph);

// For a CPU: makes two sums of each long one down a tensor's columns, the first of which reads memory in order.
Graph splitColumnSums(const Graph& graph, const DeviceTraits& device);

// Turns attention that is written out as two matmuls and a softmax into one operator. Rounding changes.
Graph recognizeAttention(const Graph& graph);

// Rounds operands and results to 16 bits, for a graph with its composites whole. Outputs keep their dtype.
Graph lowerPrecision(const Graph& graph, const Precision& precision, const DeviceTraits& device);

// Which nodes have the same value in every call, given that those inputs do.
std::vector<bool> frozenNodes(const Graph& graph, const std::set<int>& frozen);

// Puts those nodes before all others.
Graph withFrozenFirst(const Graph& graph, const std::set<int>& frozen);

// Folds frozen per-channel scales, such as batch norm's, into a contraction's frozen weights. Rounding changes.
Graph foldScales(const Graph& graph, const std::set<int>& frozen);

// Makes contractions read their frozen weights from a prepacked copy, in blocks of output channels. Without `floats`,
// only integer contractions do.
Graph packWeights(const Graph& graph, const std::set<int>& frozen, const DeviceTraits& device, bool floats = true);

// Whether a network's layers have enough output channels to fill vectors of `block` lanes.
bool suitsChannelsLast(const Graph& graph, int block);

// The layout that each node gets if it is written to memory.
std::vector<Axes> chooseLayouts(const Graph& graph, const DeviceTraits& device);

// For each node, whether it is materialized, and why. Each other node is computed inside the kernels that need it.
std::vector<Cut> fuse(const Graph& graph, const DeviceTraits& device, const std::set<int>& frozen = {});

// Orders the nodes so that few tensors are alive at a time, and a tensor's readers come before its update in place.
Graph scheduleNodes(const Graph& graph, const DeviceTraits& device);

// A network together with its backward pass, whose stages count from 0.
struct Derivative {
  Graph forward;
  Graph graph;  // Starts as `forward` does. The output gradients follow its inputs, and the gradients its outputs.
  std::vector<OutputGradient> outputGradients;
  std::vector<Gradient> gradients;
  // For each stage: the outputs whose gradients reach all of it. It need not run in a pass that has none of those.
  std::vector<std::set<int>> sources;
  // For each stage: the nodes that it must compute for stages with other sources, so that those do not read its
  // weights.
  std::vector<std::vector<NodeId>> handedOn;
};

// For a network with its composites whole, since those have rules of their own.
Derivative differentiate(const Graph& network, const DeviceTraits& device = {});

// Makes attention that needs gradients save its statistics, for a device that has a kernel for its backward pass.
Graph saveAttentionStatistics(const Graph& graph, const DeviceTraits& device);

// Sums the terms of one gradient. The gradients of slices and gathers accumulate in one tensor, without their zeros.
Value sumOf(std::vector<Value> terms);

// Which nodes the forward pass cannot compute.
std::vector<bool> dependOnOutputGradients(const Derivative& derivative);

// Which nodes the forward pass saves for the backward pass. The backward pass recomputes all else that it needs.
std::vector<bool> rematerialize(const Derivative& derivative, const DeviceTraits& device);

// The forward pass and then each backward stage, as graphs of their own, with the buffer at each of their ports.
struct Stages {
  std::vector<Buffer> buffers;
  std::vector<Graph> graphs;
  std::vector<Stage> stages;
};

Stages splitStages(const Derivative& derivative, const DeviceTraits& device);

// Cuts out a kernel for each fusion group, and turns loops and branches into steps around the kernels of their regions.
Plan extractKernels(const Graph& graph, const DeviceTraits& device, const std::set<int>& frozen = {});
Plan extractKernels(const Graph& network, const Stages& stages, const DeviceTraits& device);

// Makes convolutions and pools read their inputs from textures. The kernel that makes such an input writes it there if
// it can, and otherwise a copy is put in. Only for a plan without gradients, loops, branches and updates in place.
void placeInTextures(Plan& plan, const DeviceTraits& device);

// Places the temporaries of each stage in one arena, or in textures. The offsets hold for all values of the symbols.
void planMemory(Plan& plan);

// Runs the whole pipeline.
Plan lower(const Graph& network, DeviceTraits device, const LoweringOptions& options = {});

}  // namespace sol::ir
