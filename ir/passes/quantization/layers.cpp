#include "ir/passes/quantization/layers.h"

#include <algorithm>

#include "ir/passes/quantization/rounding.h"

namespace sol::ir {
namespace {

// Smaller layers would shrink by less than their scales take.
constexpr int64_t kFewestWeights = 128;
constexpr int64_t kFewestInTable = 1 << 14;
constexpr int64_t kShortestRow = 32;
// Finding a range and rounding take two passes over the input, which only so many products for each element pay for.
constexpr int64_t kProductsWorthRounding = 64;
constexpr int kFewestForWiderHead = 8;  // Layers of 4 bits.

// -1 if the node is made from no float input, or from codes.
int largestSource(const Graph& graph, NodeId root) {
  int found = -1;
  int64_t most = 0;
  std::set<NodeId> seen;
  for (std::vector open{root}; !open.empty();) {
    const NodeId id = open.back();
    open.pop_back();
    if (!seen.insert(id).second) continue;
    const Node& node = graph[id];
    if (isDequantized(graph, id)) return -1;
    open.insert(open.end(), node.operands.begin(), node.operands.end());
    const int64_t elements = node.op == Op::Input && isFloat(node.type.dtype) ? product(node.type.shape).constant() : 0;
    if (elements > most) std::tie(found, most) = std::pair(positionOf(node), elements);
  }
  return found;
}

bool looksUpRows(const Graph& graph, const Node& node) {
  if (node.op != Op::Gather || node.operands.size() != 3 || widened(node.type.dtype) != DType::F32) return false;
  const Shape& table = graph[node.operands[0]].type.shape;
  const Node& column = graph[node.operands[2]];
  return column.op == Op::Iota && !provablyLess(product(table), kFewestInTable) &&
         !provablyLess(table[1], kShortestRow);
}

int64_t productsForEachInput(const Graph& graph, const Node& node) {
  const Shape& weights = graph[node.operands[1]].type.shape;
  if (node.op == Op::Matmul) return weights.back().constant();
  const Window window = windowOf(graph, node);
  return (weights[0] / ConvView{node}.groups() * product(window.extents) / product(window.strides)).constant();
}

// Its weights, if the node is a layer.
std::optional<NodeId> weightsOf(const Graph& graph, const Node& node) {
  if (looksUpRows(graph, node)) return node.operands[0];
  if ((node.op != Op::Conv && node.op != Op::Matmul) || node.type.dtype != DType::F32) return std::nullopt;
  const Node& weights = graph[node.operands[1]];
  if (node.op == Op::Conv || weights.type.rank() == 2) return node.operands[1];
  return picksWholeMatrices(graph, weights) ? std::optional(weights.operands[0]) : std::nullopt;
}

Size channelsOf(const Graph& graph, const Layer& layer) {
  return graph[layer.input].type.shape[channelAxisOf(graph[layer.id])];
}

std::optional<int> statisticsOf(const Graph& graph, const Layer& layer, const Calibration& calibration) {
  const auto known = calibration.find(layer.source);
  if (known == calibration.end()) return std::nullopt;
  const int table = known->second.statistics;
  return graph[graph.inputs()[table].node].type.shape[1] == channelsOf(graph, layer) ? std::optional(table)
                                                                                     : std::nullopt;
}

void chooseRounding(const Graph& graph, Layer& layer, int bits, const Calibration& calibration) {
  const Node& node = graph[layer.id];
  if (const auto known = calibration.find(layer.source); known != calibration.end() && known->second.keepsBits) {
    layer.statistics.reset();
    return;
  }
  if (bits == 4 && node.op == Op::Matmul && !provablyLess(channelsOf(graph, layer), kNibbleGroup))
    std::tie(layer.bits, layer.group) = std::pair(4, kNibbleGroup);
  if (layer.statistics && node.op == Op::Conv) {
    layer.scaling = Scaling::Static;
  } else if (layer.bits == 4 || productsForEachInput(graph, node) >= kProductsWorthRounding) {
    layer.scaling = Scaling::Dynamic;
  } else {
    layer.statistics.reset();
  }
}

}  // namespace

std::vector<Layer> layersOf(const Graph& graph, const std::vector<bool>& frozen, const Precision& precision,
                            const Calibration& calibration) {
  std::vector<Layer> layers;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const std::optional<NodeId> weights = weightsOf(graph, node);
    const bool isTable = node.op == Op::Gather;
    if (frozen[id] || !weights || !frozen[*weights] || !precision.always.contains(isTable ? Op::Matmul : node.op))
      continue;
    const int source = largestSource(graph, *weights);
    // Such as a constant filter, or a scalar that has been broadcast.
    if (source < 0 || provablyLess(product(graph[graph.inputs()[source].node].type.shape), kFewestWeights) ||
        provablyLess(product(graph[*weights].type.shape), kFewestWeights))
      continue;
    Layer& layer = layers.emplace_back(id, isTable ? -1 : node.operands[0], *weights, source, 8, Scaling::None);
    if (!isTable) layer.statistics = statisticsOf(graph, layer, calibration);
  }
  suitLanguageModel(graph, layers, precision.weightBits);
  int narrow = 0;
  for (Layer& layer : layers) {
    if (layer.input < 0 || layer.rotates) continue;
    // No later layer averages out the last one's error.
    const bool isWiderHead = &layer == &layers.back() && narrow + 1 >= kFewestForWiderHead;
    chooseRounding(graph, layer, isWiderHead ? 8 : precision.weightBits, calibration);
    narrow += layer.bits == 4 ? 1 : 0;
  }
  return layers;
}

}  // namespace sol::ir
