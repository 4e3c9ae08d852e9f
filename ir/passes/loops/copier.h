#pragma once

#include "ir/core/value.h"

namespace sol::ir {

// Copies nodes from one graph to another on demand, each with all that it needs.
class Copier {
 public:
  // Gives the copy of a node that is not to be made from its operands. It must have one for each input that is reached.
  using Leaf = std::function<std::optional<Value>(NodeId id)>;

  Copier(const Graph& source, Graph& target, Leaf leaf) : source_(source), target_(target), leaf_(std::move(leaf)) {}

  Value operator()(NodeId root) {
    // An explicit stack, because regions may be deep.
    for (std::vector<NodeId> open{root}; !open.empty();) {
      const NodeId id = open.back();
      const size_t waiting = open.size();
      if (!copies_.contains(id)) {
        if (const std::optional<Value> given = leaf_(id)) copies_[id] = given->id;
      }
      if (!copies_.contains(id)) {
        Node node = source_[id];
        for (NodeId& operand : node.operands) {
          const auto found = copies_.find(operand);
          if (found == copies_.end()) open.push_back(operand);
          if (found != copies_.end()) operand = found->second;
        }
        if (open.size() > waiting) continue;
        copies_[id] = target_.add(std::move(node));
      }
      open.pop_back();
    }
    return {&target_, copies_.at(root)};
  }

  // Copies the checks and the assumptions too, and returns the copies of the outputs.
  std::vector<Value> all() {
    addConditions();
    return mapped(source_.outputs(), [&](const Port& port) { return (*this)(port.node); });
  }

  void addConditions() {
    for (const Size& size : source_.assumptions()) target_.assume(size);
    for (const NodeId check : source_.checks()) target_.addCheck((*this)(check).id);
  }

 private:
  const Graph& source_;
  Graph& target_;
  Leaf leaf_;
  std::map<NodeId, NodeId> copies_;
};

}  // namespace sol::ir
