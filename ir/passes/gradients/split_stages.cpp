// Cuts a Derivative into one graph for each stage. A stage computes what its results need, except for the values that
// an earlier stage has left in buffers.
#include <algorithm>
#include <utility>

#include "ir/passes/gradients/overwrite_saved.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

constexpr int kNone = -1;

// A stage, in the nodes of the whole derivative.
struct Part {
  std::vector<int> ports;  // Its outputs there.
  std::set<NodeId> reads;
  std::set<NodeId> computes;
  std::set<NodeId> handsOn;
};

class Split {
 public:
  Split(const Derivative& derivative, const DeviceTraits& device)
      : derivative_(derivative),
        graph_(derivative.graph),
        device_(device),
        saved_(rematerialize(derivative, device)),
        late_(dependOnOutputGradients(derivative)),
        home_(graph_.size(), kNone),
        bufferOf_(graph_.size(), kNone) {
    // The booleans that test which output gradients are present are recomputed in each stage that needs them, since the
    // stage that computed them first may not have run.
    for (NodeId id = 0; id < graph_.size(); ++id)
      late_[id] =
          late_[id] && (graph_[id].type.dtype != DType::Bool || graph_[id].isTuple() || graph_[id].op == Op::Result);
  }

  Stages run() {
    const auto outputs = static_cast<int>(derivative_.forward.outputs().size());
    parts_.push_back({axesBetween(0, outputs)});
    parts_.resize(derivative_.sources.size() + 1);
    for (int i = 0; i < std::ssize(derivative_.gradients); ++i)
      parts_[derivative_.gradients[i].stage + 1].ports.push_back(outputs + i);
    for (int part = 0; part < std::ssize(parts_); ++part) gatherNodes(part);

    for (const Port& port : derivative_.forward.inputs()) bufferOf_[port.node] = addBuffer(port.node, port.order);
    for (int part = 0; part < std::ssize(parts_); ++part) addStage(part);
    holdBackGradients();
    keepAliases();
    if (device_.writesInPlace && !device_.simt) overwriteSavedTensors(result_, device_);
    return std::move(result_);
  }

 private:
  // The caller may update a parameter as soon as it has its gradient, so that waits for the last stage that reads it.
  // Stages with other sources that take the parameter's gradient come earlier.
  void holdBackGradients() {
    std::vector<Stage>& stages = result_.stages;
    const auto inputs = std::ssize(derivative_.forward.inputs());
    for (size_t own = 1; own < stages.size(); ++own) {
      for (Gradient& gradient : std::exchange(stages[own].gradients, {})) {
        size_t last = gradient.of < inputs ? stages.size() - 1 : own;
        const auto reads = [&] {
          return haveSameSources(own, last) && std::ranges::count(stages[last].inputs, gradient.of) > 0;
        };
        while (last > own && !reads()) --last;
        stages[last].gradients.push_back(std::move(gradient));
      }
    }
  }

  // The forward pass may overwrite an input if the backward pass reads neither its old value nor its new one.
  void keepAliases() {
    const Stage& forward = result_.stages.front();
    const std::vector<Port>& inputs = derivative_.forward.inputs();
    const auto positionIn = [](const std::vector<int>& buffers, int buffer) {
      return static_cast<int>(std::ranges::find(buffers, buffer) - buffers.begin());
    };
    for (int buffer = 0; buffer < std::ssize(inputs); ++buffer) {
      const auto isReadBy = [&](const Part& part) { return part.reads.contains(inputs[buffer].node); };
      if (inputs[buffer].alias < 0 || !isReadBy(parts_[0]) || std::ranges::count_if(parts_, isReadBy) > 1) continue;
      const int output = static_cast<int>(inputs.size()) + inputs[buffer].alias;
      const auto readsOutput = [&](const Stage& stage) { return std::ranges::count(stage.inputs, output) > 0; };
      if (std::ranges::any_of(result_.stages, readsOutput)) continue;
      result_.graphs.front().setAlias(positionIn(forward.inputs, buffer), positionIn(forward.outputs, output));
    }
  }

  bool haveSameSources(size_t part, size_t other) const {
    return derivative_.sources[part - 1] == derivative_.sources[other - 1];
  }

  // Whether `part` reads the node from a buffer. A stage with other sources may not have run, and its buffers then hold
  // garbage. That is harmless only for values that depend on its output gradients, because those are masked.
  bool isLeftFor(NodeId id, int part) const {
    const Node& node = graph_[id];
    if (saved_[id]) return true;
    if (home_[id] == kNone || node.family() == Family::Leaf || isAlias(graph_, node)) return false;
    return late_[id] || (node.checkpoint != 0 && home_[id] < part && haveSameSources(home_[id], part));
  }

  void gatherNodes(int part) {
    Part& own = parts_[part];
    std::vector<NodeId> open = mapped(own.ports, [&](int port) { return graph_.outputs()[port].node; });
    if (part > 0)
      std::ranges::copy_if(derivative_.handedOn[part - 1], std::back_inserter(open),
                           [&](NodeId id) { return late_[id]; });
    for (NodeId id = 0; id < graph_.size() && part == 0; ++id) {
      if (saved_[id] || std::ranges::count(graph_.checks(), id) > 0) open.push_back(id);
    }
    while (!open.empty()) {
      const NodeId id = open.back();
      open.pop_back();
      if (own.computes.contains(id)) continue;
      // A tuple has no buffer, so the stage that has computed it hands on each result that is needed.
      const NodeId tuple = graph_[id].op == Op::Result ? graph_[id].operands.front() : kNone;
      if (tuple != kNone && part > 0 && !saved_[id] && home_[tuple] != part && isLeftFor(tuple, part))
        parts_[home_[id] = home_[tuple]].computes.insert(id);
      if (graph_[id].op == Op::Input) {
        own.reads.insert(id);
      } else if (part > 0 && isLeftFor(id, part)) {
        own.reads.insert(id);
        parts_[saved_[id] ? 0 : home_[id]].handsOn.insert(id);
      } else {
        own.computes.insert(id);
        if (part > 0) home_[id] = part;
        open.insert(open.end(), graph_[id].operands.begin(), graph_[id].operands.end());
      }
    }
  }

  int addBuffer(NodeId id, const Axes& order) {
    result_.buffers.push_back({graph_[id].type, order});
    return static_cast<int>(result_.buffers.size()) - 1;
  }

  void addOutputGradients(int part, Stage& stage) {
    for (OutputGradient given : derivative_.outputGradients) {
      if (given.stage + 1 != part) continue;
      for (int* input : {&given.buffer, &given.presence}) {
        if (*input == kNone) continue;
        const Port& port = graph_.inputs()[*input];
        *input = bufferOf_[port.node] = addBuffer(port.node, port.order);
      }
      stage.outputGradients.push_back(given);
    }
  }

  // Returns the new number of each node.
  std::map<NodeId, NodeId> copyNodes(int part, Graph& out, Stage& stage) const {
    std::map<NodeId, NodeId> moved;
    for (const NodeId id : parts_[part].reads) {
      const Node& node = graph_[id];
      const bool parameter = node.op == Op::Input && graph_.portOf(node).parameter;
      moved[id] = out.addInput(node.type, result_.buffers[bufferOf_[id]].order, parameter);
      stage.inputs.push_back(bufferOf_[id]);
    }
    for (const NodeId id : parts_[part].computes) {
      Node node = graph_[id];
      for (NodeId& operand : node.operands) operand = moved.at(operand);
      node.checkpoint = 0;
      moved[id] = out.add(std::move(node));
    }
    return moved;
  }

  void addStage(int part) {
    Stage& stage = result_.stages.emplace_back();
    Graph& out = result_.graphs.emplace_back();
    addOutputGradients(part, stage);
    const std::map<NodeId, NodeId> moved = copyNodes(part, out, stage);
    const std::vector<Axes> layouts = chooseLayouts(out, device_);

    std::multimap<NodeId, int> results;
    for (const int number : parts_[part].ports) {
      const Port& port = graph_.outputs()[number];
      const int buffer = addBuffer(port.node, port.order);
      results.emplace(port.node, buffer);
      if (part == 0 && bufferOf_[port.node] == kNone) bufferOf_[port.node] = buffer;
      if (part == 0) continue;
      stage.gradients.push_back(derivative_.gradients[number - derivative_.forward.outputs().size()]);
      stage.gradients.back().buffer = buffer;
    }
    // A gradient is the caller's to keep and to change, so later stages get a copy of their own.
    for (const NodeId id : parts_[part].handsOn) {
      if (part > 0 || bufferOf_[id] == kNone) results.emplace(id, bufferOf_[id] = addBuffer(id, layouts[moved.at(id)]));
    }
    // In the order in which they are made, which is the order that the kernels get.
    for (const auto& [id, buffer] : results) {
      out.addOutput(moved.at(id), result_.buffers[buffer].order);
      stage.outputs.push_back(buffer);
    }
    for (const NodeId check : part == 0 ? graph_.checks() : std::vector<NodeId>()) out.addCheck(moved.at(check));
  }

  const Derivative& derivative_;
  const Graph& graph_;
  const DeviceTraits& device_;
  const std::vector<bool> saved_;
  std::vector<bool> late_;
  std::vector<int> home_;  // The last backward stage that has computed it.
  std::vector<int> bufferOf_;
  std::vector<Part> parts_;
  Stages result_;
};

}  // namespace

Stages splitStages(const Derivative& derivative, const DeviceTraits& device) { return Split(derivative, device).run(); }

}  // namespace sol::ir
