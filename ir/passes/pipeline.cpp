#include <algorithm>

#include "ir/core/verifier.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

Graph tidy(const Graph& graph) { return removeDeadCode(simplify(foldConstants(graph))); }

Graph optimize(Graph graph, const DeviceTraits& device, const LoweringOptions& options) {
  if (device.composites.contains(Op::ReduceSquares)) graph = fuseVariances(graph, device);
  if (device.simt) graph = sinkViews(tidy(sinkViews(centreOnMaxima(graph))));
  graph = hoistFromLoops(pruneScans(tidy(graph)));
  if (options.precision.dtype != DType::F32) graph = lowerPrecision(tidy(graph), options.precision, device);
  std::set<Op> kept = device.composites;
  kept.insert(Op::Update);
  graph = decompose(structureAttention(graph, device), kept);
  graph = tidy(device.simt ? centreOnMaxima(graph) : graph);
  return tidy(packLoopWeights(tidy(chooseUpdates(graph, device, options.frozen)), device));
}

// Whether attention is rounded as the operators that it stands for would be.
bool roundsAttentionAsItsParts(const Precision& precision) {
  const auto treatment = [&](Op op) {
    const auto sums = precision.accumulators.find(op);
    return std::pair(precision.always.contains(op), sums == precision.accumulators.end() ? DType::F32 : sums->second);
  };
  return treatment(Op::Attention) == treatment(Op::Matmul) && !precision.always.contains(Op::Softmax);
}

Plan lowerTraining(Graph graph, DeviceTraits device, LoweringOptions options) {
  if (device.simt) {
    graph = removeDeadCode(saveReluResults(sinkViews(graph)));
  } else {
    device.channelBlock = 0;
  }
  options.frozen.clear();
  Stages stages = splitStages(differentiate(saveAttentionStatistics(hoistFromLoops(graph), device), device), device);
  for (Graph& stage : stages.graphs) stage = optimize(stage, device, options);
  for (Graph& stage : std::span(stages.graphs).subspan(1)) {
    if (device.simt) stage = removeDeadCode(widenLibraryResults(stage));
  }
  return extractKernels(graph, stages, device);
}

Plan lowerInference(Graph graph, DeviceTraits device, const LoweringOptions& options) {
  const std::set<int>& frozen = options.frozen;
  graph = removeDeadCode(unflattenMatmuls(tidy(graph)));
  if (device.channelBlock > 0 && suitsChannelsLast(graph, device.channelBlock) == (options.layouts == Layouts::Other)) {
    device.channelBlock = 0;
  }
  if (device.composites.contains(Op::Attention) && roundsAttentionAsItsParts(options.precision)) {
    graph = removeDeadCode(recognizeAttention(graph));
    device.composites.insert(Op::Pack);  // For the copies of biases.
  }
  if (!frozen.empty()) graph = removeDeadCode(foldScales(graph, frozen));
  graph = optimize(graph, device, options);
  if (!frozen.empty() && device.channelBlock > 0) graph = removeDeadCode(packWeights(graph, frozen, device));
  return extractKernels(graph, device, frozen);
}

}  // namespace

Plan lower(const Graph& network, DeviceTraits device, const LoweringOptions& options) {
  verifyNetwork(network);
  if (options.layouts == Layouts::RowMajor) {
    device.channelsFirst = false;
    device.channelBlock = 0;
  }
  device.loopBlock = device.channelBlock;
  const Graph graph = flattenBranches(network);
  const bool trains = std::ranges::any_of(graph.outputs(), &Port::differentiable);
  Plan plan = trains ? lowerTraining(graph, device, options) : lowerInference(graph, device, options);
  if (options.textures && device.textureWidth > 0) placeInTextures(plan, device);
  planMemory(plan);
  return plan;
}

}  // namespace sol::ir
