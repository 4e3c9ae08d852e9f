// Chooses which values are saved for the backward pass, and which are recomputed. A value is recomputed if a short
// elementwise chain makes it from one saved tensor: that reads no more memory than a saved copy would, and writes none.
// So is the product of two saved tensors, such as a gated MLP's, whose own gradients read both anyway.
// All that lies inside a checkpoint is recomputed. A CustomGradient node stands for a weight's value during the forward
// pass, so it cannot be recomputed.
#include <algorithm>

#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

constexpr int kMostRecomputed = 48;

// What it takes to compute a node again.
struct Recipe {
  std::set<NodeId> tensors;  // Read in full.
  std::set<NodeId> small;    // Read through a broadcast.
  std::set<NodeId> steps;
  std::set<Op> functions;  // One that occurs twice suggests the steps of a loop, which should each save their result.
};

class Choice {
 public:
  Choice(const Derivative& derivative, const DeviceTraits& device)
      : graph_(derivative.graph),
        simt_(device.simt),
        stored_(mapped(fuse(derivative.forward, device), [](Cut cut) { return cut != Cut::None; })),
        forward_(graph_.size()),
        escapes_(graph_.size()),
        saved_(graph_.size()),
        provided_(graph_.size()) {
    stored_.resize(graph_.size());
    for (const NodeId check : graph_.checks()) forward_[check] = true;
    for (const Port& port : derivative.forward.outputs()) forward_[port.node] = escapes_[port.node] = true;
    for (NodeId id = graph_.size() - 1; id >= 0; --id) {
      const Node& node = graph_[id];
      for (const NodeId operand : forward_[id] ? node.operands : std::vector<NodeId>()) {
        forward_[operand] = true;
        if (graph_[operand].checkpoint != node.checkpoint || (escapes_[id] && isAlias(graph_, node)))
          escapes_[operand] = true;
      }
    }
  }

  std::vector<bool> run(const Derivative& derivative) {
    const std::vector<bool> late = dependOnOutputGradients(derivative);
    std::vector<bool> wanted(graph_.size());
    for (const Port& port : std::span(graph_.outputs()).subspan(derivative.forward.outputs().size()))
      wanted[port.node] = true;
    for (NodeId id = graph_.size() - 1; id >= 0; --id) {
      if (!wanted[id] || !(late[id] || isAlwaysComputed(id))) continue;
      wanted[id] = false;
      for (const NodeId operand : graph_[id].operands) wanted[operand] = true;
    }
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (late[id] && graph_[id].family() == Family::Library) saveOperandsOf(graph_[id], wanted);
    }
    for (NodeId id = 0; id < graph_.size(); ++id) {
      if (wanted[id]) provide(id);
    }
    return saved_;
  }

 private:
  bool isAlwaysComputed(NodeId id) const {
    const Node& node = graph_[id];
    const bool inCheckpoint = node.checkpoint != 0 && !escapes_[id];
    if (node.op == Op::CustomGradient && forward_[id]) return false;
    const bool isCostly = isAnchor(node) || node.op == Op::Result;
    return node.family() == Family::Leaf || isAlias(graph_, node) || inCheckpoint || (!forward_[id] && !isCostly);
  }

  // A library reads from memory, so to recompute what the forward pass has stored for one would write it twice.
  void saveOperandsOf(const Node& call, const std::vector<bool>& wanted) {
    for (NodeId id : call.operands) {
      while (graph_[id].family() == Family::View) id = graph_[id].operands.front();
      if (wanted[id] && stored_[id]) provided_[id] = saved_[id] = true;
    }
  }

  void provide(NodeId id) {
    if (provided_[id]) return;
    provided_[id] = true;
    if (isAlwaysComputed(id)) {
      for (const NodeId operand : graph_[id].operands) provide(operand);
      return;
    }
    // Next best is a tensor that the forward pass writes anyway, if this one is not.
    for (const bool fromStored : {false, true}) {
      Recipe recipe;
      if ((fromStored && stored_[id]) || !follow(id, fromStored, recipe)) continue;
      if (recipe.tensors.size() > 1 && (fromStored || !multipliesSavedTensors(id, recipe))) continue;
      if (!recipe.tensors.empty() && fromStored && bytesAt(*recipe.tensors.begin()) > bytesAt(id)) continue;
      for (const NodeId source : recipe.tensors) provide(source);
      for (const NodeId source : recipe.small) provide(source);
      return;
    }
    saved_[id] = true;
  }

  // A GPU would pay a launch and a pass over memory for it.
  bool multipliesSavedTensors(NodeId id, const Recipe& recipe) const {
    while (graph_[id].op == Op::Cast) id = graph_[id].operands.front();
    const auto isSaved = [&](NodeId tensor) { return saved_[tensor]; };
    return !simt_ && graph_[id].op == Op::Mul && recipe.tensors.size() == 2 &&
           std::ranges::all_of(recipe.tensors, isSaved);
  }

  int64_t bytesAt(NodeId id) const { return product(graph_[id].type.shape).nominal() * bytesOf(graph_[id].type.dtype); }

  bool follow(NodeId id, bool fromStored, Recipe& recipe) const {
    const Node& node = graph_[id];
    if (node.op == Op::Input || saved_[id] || (fromStored && stored_[id] && node.op != Op::CustomGradient)) {
      recipe.tensors.insert(id);
      return true;
    }
    if (node.op == Op::CustomGradient) return false;
    if (node.op == Op::Broadcast) recipe.small.insert(node.operands[0]);
    if (node.op == Op::Broadcast || node.family() == Family::Leaf || !recipe.steps.insert(id).second) return true;
    const bool recomputable = node.family() == Family::Elementwise || node.family() == Family::View;
    if (!recomputable || recipe.steps.size() > kMostRecomputed) return false;
    const bool isFunction = node.op == Op::Tanh || node.op == Op::Sigmoid || node.op == Op::Sin || node.op == Op::Cos;
    if (isFunction && !recipe.functions.insert(node.op).second) return false;
    return std::ranges::all_of(node.operands, [&](NodeId operand) { return follow(operand, fromStored, recipe); });
  }

  const Graph& graph_;
  const bool simt_;
  std::vector<bool> stored_;
  std::vector<bool> forward_;
  std::vector<bool> escapes_;  // Whether the node is used outside its checkpoint.
  std::vector<bool> saved_;
  std::vector<bool> provided_;
};

}  // namespace

std::vector<bool> dependOnOutputGradients(const Derivative& derivative) {
  const Graph& graph = derivative.graph;
  std::vector<bool> late(graph.size());
  for (const OutputGradient& given : derivative.outputGradients) {
    late[graph.inputs()[given.buffer].node] = true;
    if (given.presence >= 0) late[graph.inputs()[given.presence].node] = true;
  }
  for (NodeId id = 0; id < graph.size(); ++id) {
    late[id] = late[id] || std::ranges::any_of(graph[id].operands, [&](NodeId operand) { return late[operand]; });
  }
  return late;
}

std::vector<bool> rematerialize(const Derivative& derivative, const DeviceTraits& device) {
  return Choice(derivative, device).run(derivative);
}

}  // namespace sol::ir
