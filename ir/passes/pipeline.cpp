#include <algorithm>

#include "ir/core/verifier.h"
#include "ir/passes/passes.h"
#include "ir/passes/quantization.h"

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
  } else if (device.channelBlock > 0 &&
             suitsChannelsLast(graph, device.channelBlock) == (options.layouts == Layouts::Other)) {
    device.channelBlock = 0;
  }
  options.frozen.clear();
  device.chains = false;
  Stages stages = splitStages(differentiate(saveAttentionStatistics(hoistFromLoops(graph), device), device), device);
  for (Graph& stage : stages.graphs) {
    if (!device.simt && device.channelBlock > 0) stage = splitColumnSums(stage, device);
    stage = optimize(stage, device, options);
  }
  for (Graph& stage : std::span(stages.graphs).subspan(1)) {
    stage = removeDeadCode(device.simt ? widenLibraryResults(stage) : splitK(stage));
  }
  return extractKernels(graph, stages, device);
}

bool hasNode(const Graph& graph, const std::function<bool(NodeId)>& test) {
  return std::ranges::any_of(axesBetween(0, graph.size()), test);
}

Graph withoutCustomGradients(const Graph& graph) {
  return rewrite(graph, [](Graph& out, const Node& node) {
    return node.op == Op::CustomGradient ? node.operands.front() : out.add(node);
  });
}

// It comes before any pass that depends on the device, so that all devices get the same weights.
Graph quantized(Graph graph, const DeviceTraits& device, LoweringOptions& options, const Calibration& calibration) {
  graph = removeDeadCode(unflattenMatmuls(tidy(exposeLayers(graph, options.frozen, options.precision))));
  graph = tidy(hoistFromLoops(pruneScans(tidy(foldScales(graph, options.frozen)))));
  return quantizeLayers(graph, options.frozen, options.precision, calibration, device);
}

Plan lowerInference(Graph graph, DeviceTraits device, LoweringOptions options, const Calibration& calibration) {
  const std::set<int>& frozen = options.frozen;
  const Precision& precision = options.precision;
  graph = withoutCustomGradients(graph);
  if (precision.weightBits != 0) graph = quantized(graph, device, options, calibration);
  graph = removeDeadCode(unflattenMatmuls(tidy(graph)));
  if (device.chains) graph = tidy(sinkPermutes(graph));
  const bool suitsLayout = device.channelBlock > 0 && suitsChannelsLast(graph, device.channelBlock);
  if (device.composites.contains(Op::Attention) &&
      (precision.weightBits != 0 || roundsAttentionAsItsParts(precision))) {
    graph = removeDeadCode(recognizeAttention(graph));
    device.composites.insert(Op::Pack);  // For the copies of biases.
  }
  if (!frozen.empty() && precision.weightBits == 0) graph = removeDeadCode(foldScales(graph, frozen));
  const bool hasCodes = hasNode(graph, [&](NodeId id) { return isDequantized(graph, id); });
  if (hasCodes && device.composites.contains(Op::Dequantize) && precision.purpose != Purpose::Plain) {
    graph = tidy(mergeProducts(tidy(multiplyIntegers(graph, frozen, device)), frozen));
    device.composites.insert(Op::Pack);
  }
  // Integer contractions have only a channels-last kernel.
  const bool hasChoice = !device.composites.contains(Op::IntegerMatmul) || !hasNode(graph, [&](NodeId id) {
    return graph[id].op == Op::IntegerMatmul || graph[id].op == Op::IntegerConv;
  });
  if (hasChoice && suitsLayout == (options.layouts == Layouts::Other)) device.channelBlock = 0;
  graph = optimize(graph, device, options);
  device.chains = device.chains && device.channelBlock > 0;
  if (device.chains) graph = sumRowsFirst(graph);
  // A plan that only checks another runs too seldom to be worth a copy of the float weights.
  const bool lasts = precision.purpose == Purpose::Run || precision.purpose == Purpose::Import;
  if (!frozen.empty() && device.channelBlock > 0) graph = removeDeadCode(packWeights(graph, frozen, device, lasts));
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
  Calibration calibration;
  const Graph graph = flattenBranches(takeCalibration(network, calibration));
  const bool trains = std::ranges::any_of(graph.outputs(), &Port::differentiable);
  Plan plan = trains ? lowerTraining(graph, device, options) : lowerInference(graph, device, options, calibration);
  if (options.textures && device.textureWidth > 0) placeInTextures(plan, device);
  planMemory(plan);
  return plan;
}

}  // namespace sol::ir
