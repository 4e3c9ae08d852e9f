// A graph with all that has been decided about its nodes before kernels are cut out of it. A root is a materialized
// node that a kernel computes. Its body is all that the kernel computes for it, down to other materialized nodes.
#pragma once

#include "ir/passes/kernels/in_place.h"
#include "ir/passes/kernels/walks.h"

namespace sol::ir {

struct FusedGraph {
  FusedGraph(const Graph& source, const DeviceTraits& device, const std::set<int>& frozenInputs);

  const Node& operator[](NodeId id) const { return graph[id]; }
  bool isMaterialized(NodeId id) const { return cuts[id] != Cut::None; }
  bool isRoot(NodeId id) const { return isMaterialized(id) && graph[id].op != Op::Input && graph[id].op != Op::Result; }

  // What a root's kernel computes: for an update, its part without the reshapes that add dimensions of size 1. On a
  // SIMT device, a vector is computed before the reshape that drops such dimensions, in the shape of its reduction.
  NodeId valueOf(NodeId root) const;
  // The layout of that value. For an update, it follows from the whole tensor's.
  Axes orderOfValue(NodeId root) const;
  // For each dimension of an update's value, the dimension of the whole that it runs along, or -1 if its size is 1.
  Axes axesOfValue(NodeId update) const;

  // A use of `id` by a node of a body, or by the kernel's output if `reader` is kNoNode. It is `aligned` if each node
  // on the way there from the output is one that the caller's predicate accepts.
  struct Read {
    NodeId id;
    NodeId reader;
    bool aligned;
    bool readerIsAligned;
    friend auto operator<=>(const Read&, const Read&) = default;
  };
  // Whether the node takes each element from the same position of its operands, in row-major order.
  bool keepsOrder(const Node& node) const { return node.family() == Family::Elementwise || squeezes(graph, node); }
  // All the uses in a root's body. A writer's base is left out.
  std::set<Read> readsOf(NodeId root, const std::function<bool(const Node&)>& accepts) const;
  std::set<Read> readsOf(NodeId root) const {
    return readsOf(root, [this](const Node& node) { return keepsOrder(node); });
  }
  // The materialized nodes that it takes to compute or to copy a node.
  std::set<NodeId> sourcesOf(NodeId id) const;

  const DeviceTraits& device;
  const Graph graph;  // In the order in which it runs.
  const std::vector<Cut> cuts;
  const std::vector<bool> frozen;
  const std::vector<NodeId> overwritten;
  const std::vector<int> uses;
  const Walks walks;
  std::vector<Axes> layouts;
};

// The roots that one launch computes, in their order. A loop or a branch is a group of its own.
using Group = std::vector<NodeId>;

// Merges roots into kernels with several outputs, and returns all groups in the order in which they run.
std::vector<Group> groupRoots(const FusedGraph& fused);

// Merges groups into chains, if the device has those.
std::vector<Group> chainGroups(const FusedGraph& fused, std::vector<Group> groups);

// For each root, whether its kernel can work in the memory of the node that it overwrites, because no later one reads
// it.
std::vector<bool> bufferize(const FusedGraph& fused, const std::vector<Group>& groups);

// Whether the updates that end at `last` write every element, and nothing reads the tensor in between.
bool overwritesAll(const FusedGraph& fused, NodeId last);

}  // namespace sol::ir
