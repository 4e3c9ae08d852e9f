// A language model has a few channels that are hundreds of times as loud as the others, and each error in its logits
// shows in its text. So its matmuls have scales for groups at 8 bits too, and their operands are rotated.
#include <algorithm>
#include <ranges>

#include "ir/passes/quantization/layers.h"
#include "ir/passes/quantization/rounding.h"

namespace sol::ir {
namespace {

constexpr size_t kFewestMatmuls = 5;
constexpr int64_t kLeastOutputsForEachInput = 3;  // Of a vocabulary.
// With scales for groups of 64, one weight in so many can have 8 bits, and the mean is still 4.5.
constexpr int64_t kWeightsForEachByte = 16;

int64_t sizeOf(const Graph& graph, const Layer& layer) { return product(graph[layer.weights].type.shape).constant(); }

// The bytes go to the smallest layers, where they buy most: those for keys and values, and routers. Layers of one size
// get them all or none. What is left goes to the last layers, whose errors no others average out.
void spendBytes(const Graph& graph, std::vector<Layer*> layers) {
  std::map<int64_t, int64_t> totals;  // By the size of one layer.
  int64_t left = 0;
  for (const Layer* layer : layers) {
    totals[sizeOf(graph, *layer)] += sizeOf(graph, *layer);
    left += sizeOf(graph, *layer);
  }
  left /= kWeightsForEachByte;
  int64_t largest = 0;
  for (const auto& [size, total] : totals) {
    if (total > left) break;
    std::tie(largest, left) = std::pair(size, left - total);
  }
  // The weights come in the same order in all of a model's plans.
  std::ranges::stable_sort(layers, std::greater(), &Layer::source);
  for (Layer* layer : layers) {
    if (sizeOf(graph, *layer) <= largest) continue;
    left -= sizeOf(graph, *layer);
    if (left < 0) layer->bits = 4;
  }
}

// The node behind any widening and transposing, and whether it is transposed.
std::pair<NodeId, bool> matrixBehind(const Graph& graph, NodeId id) {
  bool isTransposed = false;
  for (; isAlias(graph, graph[id]) && (graph[id].op == Op::Cast || graph[id].op == Op::Permute);
       id = graph[id].operands[0])
    isTransposed = isTransposed != (graph[id].op == Op::Permute);
  return {id, isTransposed};
}

bool isTied(const Graph& graph, const Layer& table, const Layer& head) {
  const Node& lookUp = graph[table.id];
  const Node& row = graph[lookUp.operands[1]];
  const auto [matrix, isTransposed] = matrixBehind(graph, head.weights);
  return matrixBehind(graph, table.weights) == std::pair(matrix, !isTransposed) && row.op == Op::Broadcast &&
         graph[row.operands[0]].type.shape.back() == 1 && axisOf(graph[lookUp.operands[2]]) == lookUp.type.rank() - 1 &&
         lookUp.type.shape.back() == graph[table.weights].type.shape.back();
}

}  // namespace

void suitLanguageModel(const Graph& graph, std::vector<Layer>& layers, int bits) {
  std::vector<Layer*> matmuls;
  for (Layer& layer : layers) {
    const bool isDeep =
        graph[layer.id].op == Op::Matmul && !provablyLess(graph[layer.input].type.shape.back(), kNibbleGroup);
    if (isDeep || hasExperts(graph, layer)) matmuls.push_back(&layer);
  }
  if (matmuls.empty()) return;
  const Layer& last = *matmuls.back();
  const Shape& shape = graph[last.weights].type.shape;
  const bool hasHead = matmuls.size() >= kFewestMatmuls && &last == &layers.back() && shape.size() == 2 &&
                       !provablyLess(shape[1], shape[0] * kLeastOutputsForEachInput);
  if (!hasHead && std::ranges::none_of(matmuls, [&](const Layer* layer) { return hasExperts(graph, *layer); })) return;
  for (Layer* layer : matmuls)
    std::tie(layer->scaling, layer->group, layer->rotates) = std::tuple(Scaling::Dynamic, kRotatedGroup, true);
  if (hasHead) matmuls.pop_back();
  if (bits == 4) spendBytes(graph, matmuls);
  for (Layer& layer : layers) {
    if (hasHead && layer.input < 0 && isTied(graph, layer, last)) layer.head = last.id;
  }
}

}  // namespace sol::ir
