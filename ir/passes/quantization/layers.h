// The layers of a network that a quantizing precision applies to.
#pragma once

#include <optional>

#include "ir/passes/quantization.h"

namespace sol::ir {

// How a layer's input is rounded. docs/formats.md has these numbers.
enum class Scaling : uint8_t {
  None,     // It stays float.
  Dynamic,  // With a scale for each token, each sample or each group, from its own values.
  Static,   // With calibrated scales.
};

// A matmul, a convolution, or a gather that looks up the rows of an embedding.
struct Layer {
  NodeId id;
  NodeId input;    // -1 for an embedding.
  NodeId weights;  // For experts, the stack from which the matmul's own operand picks.
  int source;      // The position of the largest input of the graph that the weights are made from.
  int bits;
  Scaling scaling;
  std::optional<int> statistics;  // The position of its Op::Calibrated table, if it makes use of one.
  int64_t group = 0;              // How many of a matmul's input channels share their scales. 0 if all do.
  bool rotates = false;           // Whether each group of the input and of the weights is rotated before it is rounded.
  std::optional<NodeId> head;     // For an embedding, the layer whose rounded weights it reads.
};

// In the graph's order.
std::vector<Layer> layersOf(const Graph& graph, const std::vector<bool>& frozen, const Precision& precision,
                            const Calibration& calibration);

// The recipe for networks that end in a vocabulary or have experts. It changes nothing in any other.
void suitLanguageModel(const Graph& graph, std::vector<Layer>& layers, int bits);

inline bool hasExperts(const Graph& graph, const Layer& layer) {
  return graph[layer.id].op == Op::Matmul && graph[layer.weights].type.rank() == 3;
}

inline int channelAxisOf(const Node& layer) { return layer.op == Op::Conv ? 1 : layer.type.rank() - 1; }

}  // namespace sol::ir
