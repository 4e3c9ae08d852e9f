// What scheduling, fusion and bufferization have to agree on for a node to be written in place.
#pragma once

#include <algorithm>

#include "ir/passes/passes.h"

namespace sol::ir {

inline constexpr NodeId kNoNode = -1;

// A writer changes some elements of its first operand, which is called its base.
inline bool isWriter(const Node& node) { return node.op == Op::Update || node.family() == Family::Scatter; }

// For each node, the one whose memory it would like to take over, or kNoNode. That is a writer's base, or the input
// that an output may alias.
inline std::vector<NodeId> overwrittenNodes(const Graph& graph, const DeviceTraits& device) {
  std::vector<NodeId> overwritten(graph.size(), kNoNode);
  if (!device.writesInPlace) return overwritten;
  for (const Port& input : graph.inputs()) {
    if (input.alias >= 0 && graph.outputs()[input.alias].node != input.node)
      overwritten[graph.outputs()[input.alias].node] = input.node;
  }
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (!isWriter(graph[id])) continue;
    const Node& base = graph[graph[id].operands.front()];
    const bool isDonated = base.op == Op::Input && graph.portOf(base).alias >= 0;
    const bool isComputed = base.family() != Family::Leaf && base.family() != Family::View;
    overwritten[id] = isDonated || isComputed ? graph[id].operands.front() : kNoNode;
  }
  return overwritten;
}

// The states and sequences of a loop, which it needs in row-major order. None for any other node.
inline std::span<const NodeId> steppedOperandsOf(const Node& node) {
  if (node.op == Op::Scan) return std::span(node.operands).first(ScanView{node}.firstArgument());
  return std::span(node.operands).first(node.op == Op::While ? WhileView{node}.states() + 1 : 0);
}

// Whether a node only gives another shape or order to all the elements of its operand.
inline bool showsAll(const Node& node) { return node.op == Op::Reshape || node.op == Op::Permute; }

// How a reader of an update's base relates to the part that the update writes.
enum class Overlap : uint8_t { None, Exact, Other };

inline Overlap overlapOf(const Graph& graph, const Node& reader, const Node& update) {
  if (reader.op != Op::Slice || update.op != Op::Update || reader.operands[0] != UpdateView{update}.base())
    return Overlap::Other;
  const Shape& starts = UpdateView{update}.starts();
  const Shape& counts = graph[UpdateView{update}.part()].type.shape;
  bool exact = reader.type.shape == counts;
  for (size_t axis = 0; axis < starts.size(); ++axis) {
    const Size& start = SliceView{reader}.start(axis);
    const bool isDense = SliceView{reader}.step(axis) == 1;
    const bool before = provablyNonNegative(starts[axis] - start - reader.type.shape[axis]);
    if (isDense && (before || provablyNonNegative(start - starts[axis] - counts[axis]))) return Overlap::None;
    exact = exact && isDense && start == starts[axis];
  }
  return exact ? Overlap::Exact : Overlap::Other;
}

}  // namespace sol::ir
