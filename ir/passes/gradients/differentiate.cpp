// Reverse-mode automatic differentiation, with the backward pass cut into stages.
//
// A stage's sources are the outputs whose gradients reach it, and all its nodes have the same sources. So a backward
// pass from some of the outputs runs just the stages that a framework's own graph would reach. A stage also ends once
// it has its share of the memory. An output that the network goes on to use is a boundary too: the caller sees its
// whole gradient, and may change it, before the stages behind it start.
#include <algorithm>
#include <utility>

#include "ir/core/verifier.h"
#include "ir/library/calls.h"
#include "ir/passes/gradients/overwrite_saved.h"
#include "ir/passes/gradients/pullbacks.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

constexpr int64_t kMostStages = 16;
constexpr int64_t kLeastStageBytes = 1 << 20;

using Sources = std::set<int>;  // Positions of outputs.

// The term that one user of a node adds to that node's gradient.
struct Term {
  Value value;
  Sources sources;
  int stage;
  int result = 0;  // Which of a tuple's results it belongs to.
};

// The whole gradient of a node's results.
struct Total {
  Gradients values;
  Sources sources;
  int stage;
};

// The stage that is being filled, among those with the same sources.
struct OpenStage {
  int number;
  int64_t bytes = 0;
  bool afterMatmul = false;  // Whether the last node with several operands was a contraction.
};

// Whether the node only rearranges its first operand's elements, and reads no other tensor.
bool rearranges(const Graph& graph, const Node& node) {
  const bool padsWithConstant = node.op == Op::Pad && graph[node.operands[1]].op == Op::Constant;
  return node.family() == Family::View || node.op == Op::Cast || padsWithConstant;
}

class Differentiation {
 public:
  Differentiation(const Graph& network, const DeviceTraits& device)
      : network_(network),
        simt_(device.simt),
        pairsBFloat_(device.pairsBFloat),
        activity_(network),
        pullbacks_(network, result_.graph, activity_, device.simt),
        terms_(network.size()),
        firstUser_(network.size(), network.size()) {}

  Derivative run() {
    copyForward();
    int64_t total = 0;
    for (NodeId id = network_.size() - 1; id >= 0; --id) {
      total += weightOf(id);
      for (const NodeId operand : network_[id].operands) firstUser_[operand] = id;
    }
    for (const Port& port : network_.outputs())
      firstUser_[port.node] = port.node;  // It is not finished before its output gradient is added.
    const int64_t share = std::max(total / kMostStages, kLeastStageBytes);

    for (NodeId id = network_.size() - 1; id >= 0; --id) {
      if (!activity_.of(id)) continue;
      addOutputGradients(id);
      if (network_[id].op == Op::Input) finish(id);
      if (terms_[id].empty()) continue;
      const Sources sources = pullBack(id);
      OpenStage& stage = open_.at(sources);
      stage.bytes += weightOf(id);
      if (const Family family = network_[id].family(); network_[id].operands.size() > 1)
        stage.afterMatmul = family == Family::Contraction || family == Family::Library;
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
    const bool isCalled = node.op == Op::Result && network_[node.operands[0]].family() == Family::Library;
    const bool counts = activity_.of(id) && (node.op == Op::Input || isAnchor(node) || isCalled);
    return counts ? product(node.type.shape).nominal() * bytesOf(node.type.dtype) : 0;
  }

  Value moved(NodeId id) const { return pullbacks_.copyOf(id); }

  // A weight may be updated between the forward and the backward pass, and what a framework has computed from it keeps
  // its old value. SOL may rematerialize such a value. So the weight is read through a CustomGradient node, which is
  // saved if the backward pass needs it. Inside a checkpoint, the weight itself is read again.
  Value ofFirstValue(NodeId id) {
    Node node = network_[id];
    if (node.op == Op::Input) {
      const Port& port = network_.portOf(node);
      return port.parameter && activity_.of(id) ? make(Op::CustomGradient, {moved(id), moved(id)}) : moved(id);
    }
    if (node.op == Op::CustomGradient) return ofFirstValue(node.operands[0]);
    if (!isAlias(network_, node)) return moved(id);
    node.operands[0] = ofFirstValue(node.operands[0]).id;
    return {&graph(), graph().add(std::move(node))};
  }

  Node forwardNode(NodeId id) {
    Node node = network_[id];
    const bool mayBeRecomputed =
        node.family() == Family::Elementwise && !isAlias(network_, node) && node.checkpoint == 0;
    for (NodeId& operand : node.operands) operand = (mayBeRecomputed ? ofFirstValue(operand) : moved(operand)).id;
    return node;
  }

  void copyForward() {
    for (NodeId id = 0; id < network_.size(); ++id) {
      const Node& node = network_[id];
      graph().setCheckpoint(node.checkpoint);
      if (node.op == Op::Input) {
        Port port = network_.portOf(node);
        port.differentiable = false;
        pullbacks_.addInput({&graph(), graph().addInput(node.type, port)});
      } else {
        pullbacks_.add(node.op == Op::CustomGradient ? pullbacks_.moved(id) : forwardNode(id));
      }
    }
    for (const Size& size : network_.assumptions()) graph().assume(size);
    for (const NodeId check : network_.checks()) graph().addCheck(moved(check).id);
    for (const Port& port : network_.outputs()) {
      graph().addOutput(moved(port.node).id, port.order);
      if (port.differentiable && activity_.of(port.node)) ++differentiableOutputs_;
    }
    result_.forward = graph();
  }

  // For each differentiable output that is this node, adds its output gradient as an input of the graph.
  void addOutputGradients(NodeId id) {
    bool mayDivert = network_[id].op != Op::Input;
    for (int output = 0; output < std::ssize(network_.outputs()); ++output) {
      const Port& port = network_.outputs()[output];
      if (port.node != id || !port.differentiable) continue;
      if (std::exchange(mayDivert, false) && !terms_[id].empty())
        addGradient(id, static_cast<int>(network_.inputs().size()) + output, port.order);
      const Type& type = network_[id].type;
      OutputGradient given{output, stageFor({output}), static_cast<int>(graph().inputs().size())};
      const Value gradient{&graph(), graph().addInput(type, port.order)};
      if (differentiableOutputs_ > 1) {
        given.presence = given.buffer + 1;
        presence_[output] = {&graph(), graph().addInput({DType::Bool, {}}, Axes())};
      }
      result_.outputGradients.push_back(given);
      terms_[id].push_back({cast(gradient, widened(type.dtype)), {output}, given.stage});
    }
  }

  // Adds an input's gradient as an output of the graph. False if it gets none.
  bool finish(NodeId id) {
    if (terms_[id].empty()) return false;
    const auto input = positionOf(network_[id]);
    addGradient(id, input, network_.inputs()[input].order);
    return true;
  }

  void addGradient(NodeId id, int port, const Axes& order) {
    const Total total = collect(id);
    graph().addOutput(cast(total.values.front().value_or(Value{}), network_[id].type.dtype).id, order);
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

  // A slice's gradient is masked inside its padding, so that sumOf() still sees it as one piece.
  Value masked(Value condition, Value term) {
    Node pad = term.node();
    if (!padsWithZeros(graph(), pad)) return select(condition, term, 0);
    pad.operands[0] = masked(condition, {term.graph, pad.operands[0]}).id;
    return {term.graph, graph().add(std::move(pad))};
  }

  // Sums the terms of a node's gradient. A term holds garbage if none of its sources was given a gradient, so it is
  // masked where it meets terms with other sources.
  Total collect(NodeId id) {
    Total total{};
    for (const Term& term : terms_[id]) total.sources.insert(term.sources.begin(), term.sources.end());
    total.stage = stageFor(total.sources);
    std::vector<std::vector<Value>> values(network_[id].isTuple() ? inferResults(network_, network_[id]).size() : 1);
    for (const Term& term : std::exchange(terms_[id], {})) {
      if (term.sources == total.sources) {
        values[term.result].push_back(term.value);
        continue;
      }
      NodeId computed = term.value.id;
      while (rearranges(graph(), graph()[computed])) computed = graph()[computed].operands[0];
      result_.handedOn[term.stage].push_back(computed);
      // The second test always holds. It keeps this node from being merged with an equal one of a stage that has not
      // run.
      values[term.result].push_back(masked(anyPresent(term.sources) & anyPresent(total.sources), term.value));
    }
    for (const auto& terms : values) total.values.push_back(terms.empty() ? std::nullopt : std::optional(sumOf(terms)));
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
    for (OutputGradient& given : result_.outputGradients) given.stage = numbers[given.stage];
    for (Gradient& gradient : result_.gradients) gradient.stage = numbers[gradient.stage];
    result_.sources = mapped(order, [&](int stage) { return result_.sources[stage]; });
    result_.handedOn = mapped(order, [&](int stage) { return result_.handedOn[stage]; });
  }

  Value anyPresent(const Sources& outputs) {
    Value any = presence_.at(*outputs.begin());
    for (auto output = std::next(outputs.begin()); output != outputs.end(); ++output) any = any | presence_.at(*output);
    return any;
  }

  Gradients operandGradients(NodeId id, const Gradients& ofResults) const {
    if (const std::optional<Value>& g = ofResults.front(); g && !simt_ && network_[id].family() == Family::View) {
      if (const std::optional<Value> direct = gradientBeforeView(moved(id), *g)) return {direct};
    }
    return pullbacks_.pullBack(id, ofResults);
  }

  Sources pullBack(NodeId id) {
    const Node& node = network_[id];
    graph().setCheckpoint(node.checkpoint);
    Total total = collect(id);
    // As in the frameworks. The gradient then takes half the memory, and tensor cores or pairs can multiply it.
    const bool rounds = simt_ ? isHalf(node.type.dtype) : pairsBFloat_ && node.type.dtype == DType::BF16;
    if (std::optional<Value>& g = total.values.front(); g && rounds && node.op == Op::Cast)
      g = storedAs(storedAs(*g, node.type.dtype), DType::F32);
    const bool isResult = node.op == Op::Result;
    const Gradients found = isResult ? total.values : operandGradients(id, total.values);
    for (size_t i = 0; i < found.size(); ++i) {
      if (const std::optional<Value>& term = found[i])
        terms_[node.operands[i]].push_back({*term, total.sources, total.stage, isResult ? numberOf(node) : 0});
    }
    return total.sources;
  }

  const Graph& network_;
  const bool simt_;
  const bool pairsBFloat_;
  Activity activity_;
  Derivative result_;
  Pullbacks pullbacks_;
  std::vector<std::vector<Term>> terms_;
  std::vector<NodeId> firstUser_;
  std::map<int, Value> presence_;
  int differentiableOutputs_ = 0;
  std::map<Sources, OpenStage> open_;
};

}  // namespace

Derivative differentiate(const Graph& network, const DeviceTraits& device) {
  return Differentiation(network, device).run();
}

}  // namespace sol::ir
