#pragma once

#include "ir/passes/kernels/fused_graph.h"

namespace sol::ir {

inline constexpr int kNoBuffer = -1;

// Gives a kernel symbols of its own, in the order of their first use, and notes their values for its launch.
class SymbolRenumbering {
 public:
  explicit SymbolRenumbering(Shape& values) : values_(values) {}

  // A new symbol that has this value.
  Size argument(const Size& value);
  Shape operator()(Shape sizes);

 private:
  Shape& values_;
  std::map<int, Size> symbols_;
};

// Copies into one kernel some nodes and all that they need, down to the nodes that are already in buffers.
class Extraction {
 public:
  Extraction(const FusedGraph& fused, const std::vector<Buffer>& buffers, const std::vector<int>& bufferOf)
      : fused_(fused), buffers_(buffers), bufferOf_(bufferOf) {}

  // Says that the kernel's output at `position` overwrites the node. Call it before any output is added.
  void alias(NodeId id, int position) { aliases_[id] = position; }
  // The whole of a node that is not an update, or of any node that is in a buffer.
  void addOutput(NodeId id, int buffer);
  // A node with at most one dimension that is not 1, into the buffer of a vector or a scalar.
  void addVector(NodeId id, int buffer);
  // Only the part that an update writes.
  void addPart(NodeId update, int buffer);
  // All the results of a tuple.
  void addResults(NodeId tuple, const std::vector<int>& buffers);

  // The kernel, and a launch that lacks only the kernel's number.
  std::pair<Kernel, Step> finish();

 private:
  // Sizes that take the place of some of a tensor's own.
  using Lengths = std::map<int, Size>;

  NodeId copy(NodeId id, const Lengths& lengths = {});
  NodeId addInput(NodeId id, Type type);
  // Makes arguments of the starts of a slice or an update that is a step of a walk. Returns the whole's lengths there.
  Lengths openWalks(NodeId id, const Shape& counts, Shape& starts);
  bool isViewOfBuffer(NodeId id) const;

  const FusedGraph& fused_;
  const std::vector<Buffer>& buffers_;
  const std::vector<int>& bufferOf_;
  Kernel kernel_;
  Step launch_{SOL_STEP_LAUNCH};
  std::vector<int> outputs_;
  std::map<NodeId, int> aliases_;
  std::map<std::pair<NodeId, Lengths>, NodeId> copies_;
  SymbolRenumbering renumber_{launch_.sizes};
};

}  // namespace sol::ir
