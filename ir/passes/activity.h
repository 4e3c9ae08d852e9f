#pragma once

#include "ir/core/graph.h"

namespace sol::ir {

// Activity analysis: which nodes depend on a graph's differentiable inputs. It stays valid as nodes are added.
class Activity {
 public:
  explicit Activity(const Graph& graph) : graph_(graph) {}

  bool of(NodeId id) {
    while (std::ssize(active_) <= id) {
      const Node& node = graph_[static_cast<NodeId>(active_.size())];
      bool active = node.op == Op::Input && isFloat(node.type.dtype) && graph_.portOf(node).differentiable;
      for (size_t i = 0; i < node.operands.size(); ++i) active = active || flows(node, i);
      active_.push_back(active);
    }
    return active_[id];
  }

  // Whether a gradient goes from the node to that operand.
  bool flows(const Node& node, size_t operand) {
    const bool blocks = !(isFloat(node.type.dtype) || node.isTuple()) || node.op == Op::Bitcast ||
                        (node.op == Op::CustomGradient && operand == 0);
    return !blocks && of(node.operands[operand]);
  }

 private:
  const Graph& graph_;
  std::vector<bool> active_;
};

// Whether differentiate() would fail on a node of this operator that a gradient goes through.
inline bool lacksGradient(Op op) {
  const OpInfo& info = infoOf(op);
  const bool computesFloats = info.precision != PrecisionClass::Exempt || op == Op::While;
  return computesFloats && info.gradient == nullptr;
}

}  // namespace sol::ir
