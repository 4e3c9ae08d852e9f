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
  NodeId input;  // -1 for an embedding.
  NodeId weights;
  int source;  // The position of the largest input of the graph that the weights are made from.
  int bits;
  Scaling scaling;
  std::optional<int> statistics;  // The position of its Op::Calibrated table, if it makes use of one.
};

// In the graph's order.
std::vector<Layer> layersOf(const Graph& graph, const std::vector<bool>& frozen, const Precision& precision,
                            const Calibration& calibration);

inline int channelAxisOf(const Node& layer) { return layer.op == Op::Conv ? 1 : layer.type.rank() - 1; }

}  // namespace sol::ir
