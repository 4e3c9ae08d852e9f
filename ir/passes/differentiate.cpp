// Reverse mode. A backward stage ends once it has done its share of the work, and at each output that the network goes
// on to use: the caller then sees that output's whole gradient, and may change it, before the next stage starts.
#include <algorithm>
#include <utility>
#include "ir/gradients/rules.h"
#include "ir/gradients/sum.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

constexpr int64_t kMostStages = 16;
constexpr int64_t kLeastStageBytes = 1 << 20;

// What one user gives to a cotangent.
struct Term {
  Value value;
  std::set<int> sources;  // The outputs that it comes from.
  int stage;
};

class Differentiation {
 public:
  explicit Differentiation(const Graph& network)
      : network_(network), activity_(network), terms_(network.size()), firstUser_(network.size(), network.size()) {}

  Derivative run() {
    copyForward();
    int64_t total = 0;
    for (NodeId id = network_.size() - 1; id >= 0; --id) {
      total += weightOf(id);
      for (const NodeId operand : network_[id].operands) firstUser_[operand] = id;
    }
    for (const Port& port : network_.outputs()) firstUser_[port.node] = port.node;  // Its seed is yet to come.
    const int64_t share = std::max(total / kMostStages, kLeastStageBytes);

    int64_t done = 0;
    bool afterProduct = false;  // And at most views and casts of its weights.
    for (NodeId id = network_.size() - 1; id >= 0; --id) {
      if (!activity_.of(id)) continue;
      seed(id);
      if (network_[id].op == Op::Input) finish(id);
      if (terms_[id].empty()) continue;
      pullBack(id);
      done += weightOf(id);
      if (network_[id].operands.size() > 1) afterProduct = network_[id].family() == Family::Contraction;
      bool finished = false;
      for (const NodeId operand : network_[id].operands) {
        if (network_[operand].op != Op::Input || firstUser_[operand] != id || !finish(operand)) continue;
        finished = true;
        done += weightOf(operand);
      }
      // Anywhere else, a cut would go through a chain that is better fused.
      if (finished && done >= share && afterProduct) {
        ++stage_;
        done = 0;
      }
    }
    return std::move(result_);
  }

 private:
  Graph& graph() { return result_.graph; }

  // Stages are to have equal parts of the gradients' and the activations' memory.
  int64_t weightOf(NodeId id) {
    const Node& node = network_[id];
    const bool counts = activity_.of(id) && (node.op == Op::Input || isAnchor(node));
    return counts ? product(node.type.shape).nominal() * bytesOf(node.type.dtype) : 0;
  }

  std::vector<Value> operandsOf(const Node& node) {
    std::vector<Value> operands;
    operands.reserve(node.operands.size());
    for (const NodeId operand : node.operands) operands.push_back(moved_[operand]);
    return operands;
  }

  Node movedNode(NodeId id) const {
    Node node = network_[id];
    for (NodeId& operand : node.operands) operand = moved_[operand].id;
    return node;
  }

  void copyForward() {
    for (NodeId id = 0; id < network_.size(); ++id) {
      const Node& node = network_[id];
      const std::vector<Value> in = operandsOf(node);
      graph().setCheckpoint(node.checkpoint);
      if (node.op == Op::Input) {
        const Port& port = network_.inputs()[node.attributes[0].constant()];
        moved_.push_back({&graph(), graph().addInput(node.type, port.order, port.parameter)});
      } else if (node.op == Op::Surrogate) {
        moved_.push_back(in[0]);
      } else if (node.op == Op::Normalize && activity_.of(id)) {
        moved_.push_back(normalizeInSteps(in[0], in[1], axesOf(node.attributes)));
      } else {
        moved_.push_back({&graph(), graph().add(movedNode(id))});
      }
    }
    for (const Size& size : network_.assumptions()) graph().assume(size);
    for (const NodeId check : network_.checks()) graph().addCheck(moved_[check].id);
    for (const Port& port : network_.outputs()) {
      graph().addOutput(moved_[port.node].id, port.order);
      if (port.differentiable && activity_.of(port.node)) ++seeded_;
    }
    result_.forward = graph();
  }

  // Makes the cotangents of the outputs that this node is into inputs.
  void seed(NodeId id) {
    bool mayDivert = network_[id].op != Op::Input;
    for (int output = 0; output < std::ssize(network_.outputs()); ++output) {
      const Port& port = network_.outputs()[output];
      if (port.node != id || !port.differentiable) continue;
      if (std::exchange(mayDivert, false) && !terms_[id].empty()) {
        const int stage = std::ranges::max(terms_[id], {}, &Term::stage).stage;
        addGradient(id, static_cast<int>(network_.inputs().size()) + output, port.order, stage);
        stage_ = std::max(stage_, stage + 1);
      }
      const Type& type = network_[id].type;
      Seed seed{output, stage_, static_cast<int>(graph().inputs().size())};
      const Value given{&graph(), graph().addInput(type, port.order)};
      if (seeded_ > 1) {
        seed.presence = seed.cotangent + 1;
        presence_[output] = {&graph(), graph().addInput({DType::Bool, {}}, {})};
      }
      result_.seeds.push_back(seed);
      terms_[id].push_back({cast(given, widened(type.dtype)), {output}, stage_});
    }
  }

  // Of an input. False if it gets no gradient.
  bool finish(NodeId id) {
    if (terms_[id].empty()) return false;
    const auto input = static_cast<int>(network_[id].attributes[0].constant());
    addGradient(id, input, network_.inputs()[input].order, stage_);
    return true;
  }

  void addGradient(NodeId id, int port, const Axes& order, int stage) {
    const Term total = collect(id);
    graph().addOutput(cast(total.value, network_[id].type.dtype).id, order);
    result_.gradients.push_back({port, stage, {total.sources.begin(), total.sources.end()}});
  }

  // What comes from absent cotangents alone may be anything, and is left out where it meets the rest.
  Term collect(NodeId id) {
    Term total{{}, {}, stage_};
    for (const Term& term : terms_[id]) total.sources.insert(term.sources.begin(), term.sources.end());
    std::vector<Value> values;
    for (const Term& term : std::exchange(terms_[id], {})) {
      values.push_back(term.sources == total.sources ? term.value : select(anyPresent(term.sources), term.value, 0));
    }
    total.value = sumOf(values);
    return total;
  }

  Value anyPresent(const std::set<int>& outputs) {
    Value any = presence_.at(*outputs.begin());
    for (auto output = std::next(outputs.begin()); output != outputs.end(); ++output) any = any | presence_.at(*output);
    return any;
  }

  void pullBack(NodeId id) {
    const Node& node = network_[id];
    graph().setCheckpoint(node.checkpoint);
    const Term total = collect(id);
    const Pullback pullback{movedNode(id), operandsOf(node), moved_[id], total.value};
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (activity_.flows(node, i))
        terms_[node.operands[i]].push_back({gradientOf(pullback, i), total.sources, stage_});
    }
  }

  const Graph& network_;
  Activity activity_;
  Derivative result_;
  std::vector<Value> moved_;
  std::vector<std::vector<Term>> terms_;
  std::vector<NodeId> firstUser_;
  std::map<int, Value> presence_;
  int seeded_ = 0;
  int stage_ = 0;
};

}  // namespace

Derivative differentiate(const Graph& network) { return Differentiation(network).run(); }

}  // namespace sol::ir
