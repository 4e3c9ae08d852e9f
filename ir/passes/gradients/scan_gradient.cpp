// Backpropagation through time. The backward pass of a scan is a scan in the other direction, whose states are the
// gradients of the forward one's.
//
// The forward scan stacks the results of its anchors, and the states that the backward pass reads. Elementwise code is
// computed again from those. The gradient of a weight is a sum over the steps of matmuls. Their operands are stacked
// instead, so that it becomes one large matmul after the loop.
#include <algorithm>

#include "ir/library/arrays.h"
#include "ir/library/control.h"
#include "ir/library/layers.h"
#include "ir/ops/rows.h"
#include "ir/passes/gradients/pullbacks.h"
#include "ir/passes/loops/copier.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

class ScanGradient {
 public:
  ScanGradient(Graph& graph, Node node, std::vector<bool> wanted)
      : graph_(graph), node_(std::move(node)), wanted_(std::move(wanted)) {
    std::vector<bool> carried = wanted_;
    for (int i = 0; i < scan().states(); ++i) carried[i] = isFloat(operand(i).dtype());
    both_ = differentiateRegion(scan().body(), carried);
    chooseSaved();
  }

  Value addForward() {
    Region body;
    for (int i = 0; i < scan().firstArgument(); ++i) body.addInput(typeOf(inputAt(i)));
    Copier copy(both_.graph, body.graph(), [&](NodeId id) -> std::optional<Value> {
      if (at(id).op != Op::Input) return std::nullopt;
      const int position = positionOf(at(id));
      return position < scan().firstArgument() ? Value{&body.graph(), position} : body.capture(operand(position));
    });
    copy.addConditions();
    std::vector<NodeId> outputs = both_.outputs;
    const auto stackedAt = [&](NodeId id) { return std::find(outputs.begin() + scan().states(), outputs.end(), id); };
    // A state is the row before, if its next value is stacked anyway.
    const auto sourceOf = [&](NodeId id) {
      const bool follows = isState(id) && stackedAt(outputs[positionOf(at(id))]) != outputs.end();
      return follows ? outputs[positionOf(at(id))] : id;
    };
    for (auto id = saved_.rbegin(); id != saved_.rend(); ++id) {
      if (stackedAt(sourceOf(*id)) == outputs.end()) outputs.push_back(*id);
    }
    const Values results =
        addScan(graph_, scan().steps(), operands(0, scan().states()), operands(scan().states(), scan().firstArgument()),
                scan().reverses(), body, mapped(outputs, std::ref(copy)));
    for (const NodeId id : saved_) {
      const Value rows = results[stackedAt(sourceOf(id)) - outputs.begin()];
      stacks_[id] = sourceOf(id) == id ? rows : statesBefore(operand(positionOf(at(id))), rows);
    }
    for (int i = scan().states(); i < scan().firstArgument(); ++i) {
      if (needed_[inputAt(i)]) stacks_[inputAt(i)] = operand(i);
    }
    return {&graph_, results.front().node().operands.front()};
  }

  Gradients addBackward(const Gradients& ofResults) {
    std::vector<NodeId> accumulated;
    std::set<NodeId> stackedLater;
    for (int i = scan().states(); i < std::ssize(wanted_); ++i) {
      if (!wanted_[i] || both_.gradients[i] < 0) continue;
      if (i < scan().firstArgument()) stackedLater.insert(withoutViews(both_.gradients[i]));
      if (i >= scan().firstArgument()) planTotal(both_.gradients[i], stackedLater, accumulated);
    }
    std::erase_if(stackedLater, [&](NodeId id) { return stacks_.contains(id); });

    Region body;
    Values states;
    Values sequences;
    std::map<NodeId, Value> own;
    const auto given = [&](size_t result, const Type& type) {
      return ofResults[result].value_or(constant(graph_, type, {}));
    };
    for (int i = 0; i < scan().states(); ++i) {
      if (const NodeId id = both_.outputGradients[i]; id >= 0) {
        states.push_back(given(i, typeOf(id)));
        own.emplace(id, body.addInput(typeOf(id)));
      }
    }
    const Values totals = mapped(accumulated, [&](NodeId id) {
      states.push_back(constant(graph_, typeOf(id), {}));
      return body.addInput(typeOf(id));
    });
    for (size_t i = scan().states(); i < ofResults.size(); ++i) {
      if (const NodeId id = both_.outputGradients[i]; id >= 0) stacks_[id] = given(i, stackedType(id));
    }
    for (const auto& [id, rows] : stacks_) {
      sequences.push_back(rows);
      own.emplace(id, body.addInput(typeOf(id)));
    }
    Copier copy(both_.graph, body.graph(), [&](NodeId id) -> std::optional<Value> {
      if (const auto found = own.find(id); found != own.end()) return found->second;
      return at(id).op == Op::Input ? std::optional(body.capture(operand(positionOf(at(id))))) : std::nullopt;
    });
    Values outputs;
    for (int i = 0; i < scan().states(); ++i) {
      if (const NodeId id = both_.outputGradients[i]; id >= 0)
        outputs.push_back(both_.gradients[i] >= 0 ? copy(both_.gradients[i]) : constant(body.graph(), typeOf(id), {}));
    }
    for (size_t i = 0; i < totals.size(); ++i) outputs.push_back(sumOf({totals[i], copy(accumulated[i])}));
    std::ranges::transform(stackedLater, std::back_inserter(outputs), std::ref(copy));
    const Values results = addScan(graph_, scan().steps(), states, sequences, !scan().reverses(), body, outputs);

    Gradients found(wanted_.size());
    auto next = results.begin();
    for (int i = 0; i < scan().states(); ++i) {
      if (both_.outputGradients[i] < 0) continue;
      if (wanted_[i]) found[i] = *next;
      ++next;
    }
    for (const NodeId id : accumulated) totals_[id] = *next++;
    for (const NodeId id : stackedLater) stacks_[id] = *next++;
    for (int i = scan().states(); i < std::ssize(wanted_); ++i) {
      const NodeId id = both_.gradients[i];
      if (wanted_[i]) found[i] = id < 0 ? zerosLike(operand(i)) : i < scan().firstArgument() ? stacked(id) : total(id);
    }
    return found;
  }

 private:
  ScanView scan() const { return {node_}; }
  const Node& at(NodeId id) const { return both_.graph[id]; }
  const Type& typeOf(NodeId id) const { return at(id).type; }
  NodeId inputAt(int position) const { return both_.graph.inputs()[position].node; }
  bool isState(NodeId id) const { return at(id).op == Op::Input && positionOf(at(id)) < scan().states(); }
  Value operand(int position) const { return {&graph_, node_.operands[position]}; }
  Values operands(int first, int end) const {
    return mapped(axesBetween(first, end), [&](int position) { return operand(position); });
  }

  Type stackedType(NodeId id) const {
    Type type = typeOf(id);
    type.shape.insert(type.shape.begin(), scan().steps());
    return type;
  }

  Value statesBefore(Value first, Value after) const {
    const Value all =
        scan().reverses() ? concat({after, withAxis(first, 0)}, 0) : concat({withAxis(first, 0), after}, 0);
    return slice(all, 0, scan().reverses() ? 1 : 0, scan().steps());
  }

  // The users of each node, among those that an output or a gradient needs. An output or a gradient counts as -1.
  std::vector<std::set<NodeId>> users() const {
    std::vector<std::set<NodeId>> found(both_.graph.size());
    for (const auto* ids : {&both_.outputs, &both_.gradients}) {
      for (const NodeId id : *ids) {
        if (id >= 0) found[id].insert(-1);
      }
    }
    for (NodeId id = both_.graph.size() - 1; id >= 0; --id) {
      for (const NodeId operand : found[id].empty() ? std::vector<NodeId>() : at(id).operands)
        found[operand].insert(id);
    }
    return found;
  }

  void chooseSaved() {
    const std::vector<std::set<NodeId>> used = users();
    // An anchor's result is saved after as much of its epilogue as nothing else reads, such as its bias.
    std::vector<bool> isWorthSaving(both_.backward);
    for (NodeId id = 0; id < both_.backward; ++id) {
      const bool isResult = at(id).op == Op::Result || (isAnchor(at(id)) && !at(id).isTuple());
      if (isResult || isState(id)) isWorthSaving[id] = true;
      const NodeId user = used[id].size() == 1 ? *used[id].begin() : -1;
      const bool passesOn = isWorthSaving[id] && !isState(id) && user >= 0 && user < both_.backward &&
                            at(user).family() == Family::Elementwise;
      if (passesOn) isWorthSaving[user] = true;
    }
    needed_.resize(both_.graph.size());
    for (const NodeId id : both_.gradients) {
      if (id >= 0) needed_[id] = true;
    }
    for (NodeId id = both_.graph.size() - 1; id >= 0; --id) {
      if (!needed_[id]) continue;
      if (id < both_.backward && isWorthSaving[id]) {
        saved_.insert(id);
        continue;
      }
      for (const NodeId operand : at(id).operands) needed_[operand] = true;
    }
  }

  static bool rearranges(const Node& node) { return node.op == Op::Reshape || node.op == Op::Permute; }

  NodeId withoutViews(NodeId id) const {
    while (rearranges(at(id)) && !stacks_.contains(id)) id = at(id).operands.front();
    return id;
  }

  // Whether the sum over the steps of this node is this node of the sums of its operands.
  bool isLinear(const Node& node) const {
    return rearranges(node) || padsWithZeros(both_.graph, node) || node.op == Op::Add || node.op == Op::Concat;
  }

  bool sumsItsOperands(const Node& node) const {
    return node.op == Op::ReduceSum || (node.op == Op::Matmul && node.type.rank() == 2);
  }

  // Notes what total() will need of the backward scan: nodes that it stacks, and nodes that it adds up step by step.
  void planTotal(NodeId id, std::set<NodeId>& stackedLater, std::vector<NodeId>& accumulated) const {
    const Node& node = at(id);
    if (isLinear(node)) {
      for (const NodeId x : std::span(node.operands).first(node.op == Op::Pad ? 1 : node.operands.size()))
        planTotal(x, stackedLater, accumulated);
    } else if (sumsItsOperands(node)) {
      for (const NodeId x : node.operands) stackedLater.insert(withoutViews(x));
    } else if (std::ranges::count(accumulated, id) == 0) {
      accumulated.push_back(id);
    }
  }

  // The node's value in each step, along a new first dimension.
  Value stacked(NodeId id) const {
    if (const auto found = stacks_.find(id); found != stacks_.end()) return found->second;
    const Value source = stacked(at(id).operands.front());
    if (at(id).op == Op::Reshape) return reshape(source, stackedType(id).shape);
    Axes axes{0};
    for (const int axis : axesOf(at(id))) axes.push_back(axis + 1);
    return permute(source, axes);
  }

  // The sum of the node's values in all steps.
  Value total(NodeId id) const {
    Node node = at(id);
    if (isLinear(node)) {
      for (size_t i = 0; i < node.operands.size(); ++i) {
        const bool isFilling = node.op == Op::Pad && i == 1;
        node.operands[i] = (isFilling ? constant(graph_, typeOf(node.operands[i]), {}) : total(node.operands[i])).id;
      }
      return {&graph_, graph_.add(std::move(node))};
    }
    if (!sumsItsOperands(node)) return totals_.at(id);
    const Value first = stacked(node.operands[0]);
    if (node.op == Op::ReduceSum) {
      Axes axes{0};
      for (const int axis : axesOf(node)) axes.push_back(axis + 1);
      return reshape(reduce(Op::ReduceSum, first, axes), node.type.shape);
    }
    const auto alongK = [](Value x) { return reshape(x, {x.shape()[0] * x.shape()[1], x.shape()[2]}); };
    return make(Op::Matmul, {swapLastAxes(alongK(swapLastAxes(first))), alongK(stacked(node.operands[1]))});
  }

  Graph& graph_;
  const Node node_;
  const std::vector<bool> wanted_;
  RegionDerivative both_;
  // The rest is about the nodes of `both_`.
  std::vector<bool> needed_;  // By the backward pass.
  std::set<NodeId> saved_;
  std::map<NodeId, Value> stacks_;
  std::map<NodeId, Value> totals_;
};

}  // namespace

std::pair<Value, Backward> differentiateScan(Graph& graph, const Node& scan, std::vector<bool> wanted) {
  const auto gradient = std::make_shared<ScanGradient>(graph, scan, std::move(wanted));
  return {gradient->addForward(), [gradient](const Gradients& ofResults) { return gradient->addBackward(ofResults); }};
}

}  // namespace sol::ir
