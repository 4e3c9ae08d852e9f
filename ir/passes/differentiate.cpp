// Reverse mode. All nodes of a backward stage get their gradients from the same outputs, so a pass from some outputs
// runs just the stages that a framework's own graph would reach. A stage also ends once it has done its share of the
// work. An output that the network goes on to use is a boundary: the caller sees its whole gradient, and may change it,
// before the stages behind it start.
#include <algorithm>
#include <utility>
#include "ir/gradients/rules.h"
#include "ir/gradients/sum.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

constexpr int64_t kMostStages = 16;
constexpr int64_t kLeastStageBytes = 1 << 20;

using Sources = std::set<int>;  // Outputs.

// What one user gives to a cotangent.
struct Term {
  Value value;
  Sources sources;
  int stage;
};

// The stage that is being filled, among those with the same sources.
struct OpenStage {
  int number;
  int64_t bytes = 0;
  bool afterMatmul = false;  // And at most views and casts of its weights.
};

// Whether the node only rearranges its first operand's elements, and reads no other tensor.
bool rearranges(const Graph& graph, const Node& node) {
  const bool padsWithConstant = node.op == Op::Pad && graph[node.operands[1]].op == Op::Constant;
  return node.family() == Family::View || node.op == Op::Cast || padsWithConstant;
}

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

    for (NodeId id = network_.size() - 1; id >= 0; --id) {
      if (!activity_.of(id)) continue;
      seed(id);
      if (network_[id].op == Op::Input) finish(id);
      if (terms_[id].empty()) continue;
      const Sources sources = pullBack(id);
      OpenStage& stage = open_.at(sources);
      stage.bytes += weightOf(id);
      if (network_[id].operands.size() > 1) stage.afterMatmul = network_[id].family() == Family::Contraction;
      bool finished = false;
      for (const NodeId operand : network_[id].operands) {
        if (network_[operand].op != Op::Input || firstUser_[operand] != id || !finish(operand)) continue;
        finished = true;
        stage.bytes += weightOf(operand);
      }
      // Anywhere else, a cut would go through a chain that is better fused.
      if (finished && stage.bytes >= share && stage.afterMatmul) open_.erase(sources);
    }
    sortStages();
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

  // A framework saves what it has made of a weight, so the weight may change before the backward pass without that
  // changing. This pass may compute such a value again, and so it comes from a Surrogate of the weight, which is
  // saved if it is needed. A checkpoint does read the weight again.
  Value ofFirstValue(NodeId id) {
    Node node = network_[id];
    if (node.op == Op::Input) {
      const Port& port = network_.inputs()[node.attributes[0].constant()];
      return port.parameter && activity_.of(id) ? make(Op::Surrogate, {moved_[id], moved_[id]}) : moved_[id];
    }
    if (node.op == Op::Surrogate) return ofFirstValue(node.operands[0]);
    if (!isAlias(network_, node)) return moved_[id];
    node.operands[0] = ofFirstValue(node.operands[0]).id;
    return {&graph(), graph().add(std::move(node))};
  }

  Node forwardNode(NodeId id) {
    Node node = network_[id];
    const bool mayBeRecomputed =
        node.family() == Family::Elementwise && !isAlias(network_, node) && node.checkpoint == 0;
    for (NodeId& operand : node.operands) operand = (mayBeRecomputed ? ofFirstValue(operand) : moved_[operand]).id;
    return node;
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
        moved_.push_back({&graph(), graph().add(forwardNode(id))});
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
      if (std::exchange(mayDivert, false) && !terms_[id].empty())
        addGradient(id, static_cast<int>(network_.inputs().size()) + output, port.order);
      const Type& type = network_[id].type;
      Seed seed{output, stageFor({output}), static_cast<int>(graph().inputs().size())};
      const Value given{&graph(), graph().addInput(type, port.order)};
      if (seeded_ > 1) {
        seed.presence = seed.cotangent + 1;
        presence_[output] = {&graph(), graph().addInput({DType::Bool, {}}, {})};
      }
      result_.seeds.push_back(seed);
      terms_[id].push_back({cast(given, widened(type.dtype)), {output}, seed.stage});
    }
  }

  // Of an input. False if it gets no gradient.
  bool finish(NodeId id) {
    if (terms_[id].empty()) return false;
    const auto input = static_cast<int>(network_[id].attributes[0].constant());
    addGradient(id, input, network_.inputs()[input].order);
    return true;
  }

  void addGradient(NodeId id, int port, const Axes& order) {
    const Term total = collect(id);
    graph().addOutput(cast(total.value, network_[id].type.dtype).id, order);
    result_.gradients.push_back({port, total.stage, {total.sources.begin(), total.sources.end()}});
  }

  int stageFor(const Sources& sources) {
    const auto [stage, isNew] = open_.try_emplace(sources, OpenStage{static_cast<int>(result_.sources.size())});
    if (isNew) {
      result_.sources.push_back(sources);
      result_.handedOn.emplace_back();
    }
    return stage->second.number;
  }

  // What comes from absent cotangents alone may be anything, and is left out where it meets the rest.
  Term collect(NodeId id) {
    Term total{};
    for (const Term& term : terms_[id]) total.sources.insert(term.sources.begin(), term.sources.end());
    total.stage = stageFor(total.sources);
    std::vector<Value> values;
    for (const Term& term : std::exchange(terms_[id], {})) {
      if (term.sources == total.sources) {
        values.push_back(term.value);
        continue;
      }
      NodeId computed = term.value.id;
      while (rearranges(graph(), graph()[computed])) computed = graph()[computed].operands[0];
      result_.handedOn[term.stage].push_back(computed);
      // The second test always holds. Without it, this could be one node with that of a stage that has not run.
      values.push_back(select(anyPresent(term.sources) & anyPresent(total.sources), term.value, 0));
    }
    total.value = sumOf(values);
    return total;
  }

  // A stage gets gradients from stages with some of its sources, and through an output from stages whose sources all
  // come after that output.
  void sortStages() {
    const auto rank = [&](int stage) {
      NodeId earliest = network_.size();
      for (const int output : result_.sources[stage]) earliest = std::min(earliest, network_.outputs()[output].node);
      return std::pair(-earliest, result_.sources[stage].size());
    };
    Axes order = axesBetween(0, static_cast<int>(result_.sources.size()));
    std::ranges::stable_sort(order, {}, rank);
    const Axes numbers = inverse(order);
    for (Seed& seed : result_.seeds) seed.stage = numbers[seed.stage];
    for (Gradient& gradient : result_.gradients) gradient.stage = numbers[gradient.stage];
    const std::vector sources = result_.sources;
    const std::vector handedOn = result_.handedOn;
    for (size_t i = 0; i < sources.size(); ++i) {
      result_.sources[i] = sources[order[i]];
      result_.handedOn[i] = handedOn[order[i]];
    }
  }

  Value anyPresent(const Sources& outputs) {
    Value any = presence_.at(*outputs.begin());
    for (auto output = std::next(outputs.begin()); output != outputs.end(); ++output) any = any | presence_.at(*output);
    return any;
  }

  Sources pullBack(NodeId id) {
    const Node& node = network_[id];
    graph().setCheckpoint(node.checkpoint);
    const Term total = collect(id);
    const Pullback pullback{movedNode(id), operandsOf(node), moved_[id], total.value};
    for (size_t i = 0; i < node.operands.size(); ++i) {
      if (activity_.flows(node, i))
        terms_[node.operands[i]].push_back({gradientOf(pullback, i), total.sources, total.stage});
    }
    return total.sources;
  }

  const Graph& network_;
  Activity activity_;
  Derivative result_;
  std::vector<Value> moved_;
  std::vector<std::vector<Term>> terms_;
  std::vector<NodeId> firstUser_;
  std::map<int, Value> presence_;
  int seeded_ = 0;
  std::map<Sources, OpenStage> open_;
};

}  // namespace

Derivative differentiate(const Graph& network) { return Differentiation(network).run(); }

}  // namespace sol::ir
