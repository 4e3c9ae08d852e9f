// The chain rule for single nodes, which a network and the regions in it share.
#pragma once

#include "ir/core/value.h"
#include "ir/passes/activity.h"

namespace sol::ir {

inline bool isZero(const Graph& graph, NodeId id) {
  return graph[id].op == Op::Constant && graph[id].value == Scalar();
}

inline bool padsWithZeros(const Graph& graph, const Node& node) {
  return node.op == Op::Pad && isZero(graph, node.operands[1]);
}

// A gradient for each result of a node, or for each of its operands, where there is one.
using Gradients = std::vector<std::optional<Value>>;
// Maps the gradients of a node's results to those of its operands.
using Backward = std::function<Gradients(const Gradients& ofResults)>;

// Copies the nodes of one graph into another, and later adds their gradients there.
class Pullbacks {
 public:
  Pullbacks(const Graph& source, Graph& target, Activity& activity, bool simt = false)
      : source_(source), target_(target), activity_(activity), simt_(simt) {}

  // Call one of these two for each node, in order. `node` has its operands in the target.
  void addInput(Value input) { copies_.push_back(input); }
  void add(Node node);

  Value copyOf(NodeId id) const { return copies_[id]; }
  // The node, with the copies of its operands.
  Node moved(NodeId id) const;
  // Not for an input or a Result.
  Gradients pullBack(NodeId id, const Gradients& ofResults) const;

 private:
  const Graph& source_;
  Graph& target_;
  Activity& activity_;
  bool simt_;  // As in DeviceTraits.
  std::vector<Value> copies_;
  std::map<NodeId, Backward> controls_;
};

// A region and its backward pass, in one graph.
struct RegionDerivative {
  Graph graph;      // Its inputs are the region's, and then a gradient for each floating-point output.
  NodeId backward;  // The first node of the backward pass, which starts with those gradients.
  std::vector<NodeId> outputs;
  std::vector<NodeId> outputGradients;  // -1 for an output that is no float.
  std::vector<NodeId> gradients;        // Of the region's inputs. -1 where none arrives.
};
RegionDerivative differentiateRegion(const Graph& region, const std::vector<bool>& wanted);

// Adds a scan that also stacks what its backward pass needs, and returns it. `wanted` says which operands need
// gradients.
std::pair<Value, Backward> differentiateScan(Graph& graph, const Node& scan, std::vector<bool> wanted);

inline Type gradientType(const Type& type) { return {widened(type.dtype), type.shape}; }

}  // namespace sol::ir
