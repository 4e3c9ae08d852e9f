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
  if (node.op == Op::Matmul) return weights[1].constant();
  const Window window = windowOf(graph, node);
  return (weights[0] / ConvView{node}.groups() * product(window.extents) / product(window.strides)).constant();
}

Layer ofContraction(const Graph& graph, NodeId id, int source, int bits, const Calibration& calibration) {
  const Node& node = graph[id];
  const Size channels = graph[node.operands[0]].type.shape[channelAxisOf(node)];
  const auto known = calibration.find(source);
  Layer layer{id, node.operands[0], node.operands[1], source, 8, Scaling::None};
  if (known != calibration.end() && known->second.keepsBits) return layer;
  if (known != calibration.end() && graph[graph.inputs()[known->second.statistics].node].type.shape[1] == channels)
    layer.statistics = known->second.statistics;
  if (bits == 4 && node.op == Op::Matmul && !provablyLess(channels, kNibbleGroup)) layer.bits = 4;
  if (layer.statistics && node.op == Op::Conv) {
    layer.scaling = Scaling::Static;
  } else if (layer.bits == 4 || productsForEachInput(graph, node) >= kProductsWorthRounding) {
    layer.scaling = Scaling::Dynamic;
  } else {
    layer.statistics.reset();
  }
  return layer;
}

}  // namespace

std::vector<Layer> layersOf(const Graph& graph, const std::vector<bool>& frozen, const Precision& precision,
                            const Calibration& calibration) {
  std::vector<Layer> layers;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const bool isTable = looksUpRows(graph, node);
    const bool contracts = node.op == Op::Conv || (node.op == Op::Matmul && graph[node.operands[1]].type.rank() == 2);
    const bool isLayer = isTable || (contracts && node.type.dtype == DType::F32);
    if (frozen[id] || !isLayer) continue;
    const NodeId weights = node.operands[isTable ? 0 : 1];
    if (!frozen[weights] || !precision.always.contains(isTable ? Op::Matmul : node.op)) continue;
    const int source = largestSource(graph, weights);
    // Such as a constant filter, or a scalar that has been broadcast.
    if (source < 0 || provablyLess(product(graph[graph.inputs()[source].node].type.shape), kFewestWeights) ||
        provablyLess(product(graph[weights].type.shape), kFewestWeights))
      continue;
    layers.push_back(isTable ? Layer{id, -1, weights, source, 8, Scaling::None}
                             : ofContraction(graph, id, source, precision.weightBits, calibration));
  }
  // No later layer averages out the last one's error.
  const auto hasNibbles = [](const Layer& layer) { return layer.bits == 4; };
  if (std::ranges::count_if(layers, hasNibbles) >= kFewestForWiderHead && hasNibbles(layers.back()))
    layers.back() = ofContraction(graph, layers.back().id, layers.back().source, 8, calibration);
  return layers;
}

}  // namespace sol::ir
