#include <algorithm>

#include "ir/core/text.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

constexpr int kNowhere = -1;

// Copies into one kernel a node and all that it needs, down to the nodes that are already in buffers.
class Extraction {
 public:
  Extraction(const Graph& graph, const Plan& plan, const std::vector<int>& bufferOf)
      : graph_(graph), plan_(plan), bufferOf_(bufferOf) {}

  NodeId copy(NodeId id) {
    if (const auto found = copies_.find(id); found != copies_.end()) return found->second;
    Node node = graph_[id];
    if (const int buffer = bufferOf_[id]; buffer != kNowhere) {
      launch.buffers.push_back(buffer);
      renumber(node.type.shape);
      return copies_[id] = kernel.addInput(node.type, plan_.buffers[buffer].order, plan_.buffers[buffer].parameter);
    }
    if (const auto cost = infoOf(node.op).cost) launch.operations = launch.operations + cost(graph_, node);
    if (node.op == Op::Gather && bufferOf_[node.operands[0]] != kNowhere)
      launch.sampled.push_back(bufferOf_[node.operands[0]]);
    for (NodeId& operand : node.operands) operand = copy(operand);
    node.checkpoint = 0;
    renumber(node.attributes);
    renumber(node.type.shape);
    return copies_[id] = kernel.add(std::move(node));
  }

  Kernel kernel;
  Step launch{SOL_STEP_LAUNCH};

 private:
  void renumber(Shape& sizes) {
    for (Size& size : sizes) {
      size = size.substitute([&](const Size::Atom& atom) {
        const auto [entry, added] = symbols_.emplace(atom.id, symbols_.size());
        if (added) launch.sizes.push_back(Size::symbol(atom.id));
        return Size::symbol(entry->second);
      });
    }
  }

  const Graph& graph_;
  const Plan& plan_;
  const std::vector<int>& bufferOf_;
  std::map<NodeId, NodeId> copies_;
  std::map<int, int> symbols_;
};

class Planner {
 public:
  explicit Planner(const DeviceTraits& device) : device_(device) {}

  Plan run(const Graph& network, const std::set<int>& frozen) {
    const auto addPort = [&](const Port& port) { return addBuffer(network[port.node].type, port.order); };
    const std::vector<int> inputs = mapped(network.inputs(), addPort);
    const std::vector<int> outputs = mapped(network.outputs(), addPort);
    begin(network, outputs.size());
    addSteps(network, inputs, outputs, frozen);
    plan_.prepacking = static_cast<int>(prepacking_.size());
    plan_.steps.insert(plan_.steps.begin(), prepacking_.begin(), prepacking_.end());
    return std::move(plan_);
  }

  Plan run(const Graph& network, const Stages& split) {
    plan_.buffers = split.buffers;
    begin(network, split.stages.front().outputs.size());
    for (size_t i = 0; i < split.stages.size(); ++i) {
      if (i > 0) plan_.backward.emplace_back(split.stages[i]).firstStep = static_cast<int>(plan_.steps.size());
      addSteps(split.graphs[i], split.stages[i].inputs, split.stages[i].outputs);
    }
    return std::move(plan_);
  }

 private:
  // Once all buffers but the temporaries are there.
  void begin(const Graph& network, size_t outputs) {
    plan_.inputs = static_cast<int>(network.inputs().size());
    plan_.outputs = static_cast<int>(outputs);
    plan_.firstTemporary = static_cast<int>(plan_.buffers.size());
    plan_.assumptions.assign(network.assumptions().begin(), network.assumptions().end());
    for (int i = 0; i < plan_.inputs; ++i) plan_.buffers[i].parameter = network.inputs()[i].parameter;
  }

  int addBuffer(const Type& type, const Axes& order) {
    plan_.buffers.push_back({type, order});
    return static_cast<int>(plan_.buffers.size()) - 1;
  }
  int addRowMajor(const Type& type) { return addBuffer(type, axesBetween(0, type.rank())); }

  void addSteps(const Graph& graph, const std::vector<int>& inputs, const std::vector<int>& outputs,
                const std::set<int>& frozenInputs = {}) {
    const std::vector<bool> materialized = fuse(graph, device_, frozenInputs);
    const std::vector<bool> frozen = frozenNodes(graph, frozenInputs);
    const std::vector<Axes> layouts = chooseLayouts(graph, device_);
    std::vector<int> bufferOf(graph.size(), kNowhere);
    for (size_t i = 0; i < inputs.size(); ++i) bufferOf[graph.inputs()[i].node] = inputs[i];
    // The buffers that each node fills. After the first, its kernel is a plain copy.
    std::vector<std::vector<int>> targets(graph.size());
    for (size_t i = 0; i < outputs.size(); ++i) targets[graph.outputs()[i].node].push_back(outputs[i]);

    for (NodeId id = 0; id < graph.size(); ++id) {
      if (materialized[id] && graph[id].op == Op::Scan) bufferOf[id] = addScan(graph, graph[id], bufferOf);
      if (materialized[id] && bufferOf[id] == kNowhere && frozen[id]) {
        const int target = addBuffer(graph[id].type, layouts[id]);
        addLaunch(graph, id, bufferOf, target, prepacking_);
        plan_.buffers[target].parameter = true;
        bufferOf[id] = target;
      }
      if (materialized[id] && bufferOf[id] == kNowhere && targets[id].empty()) {
        targets[id] = {addBuffer(graph[id].type, layouts[id])};
      }
      for (const int target : targets[id]) {
        addLaunch(graph, id, bufferOf, target, plan_.steps);
        // The prepacking cannot read an output.
        if (!frozen[id]) bufferOf[id] = targets[id].front();
      }
      if (std::ranges::count(graph.checks(), id) > 0)
        plan_.steps.push_back({.kind = SOL_STEP_CHECK, .buffers = {bufferOf[id]}, .fillsLast = false});
    }
  }

  void addLaunch(const Graph& graph, NodeId id, const std::vector<int>& bufferOf, int target,
                 std::vector<Step>& steps) {
    if (product(graph[id].type.shape) == 0) return;
    Extraction extraction(graph, plan_, bufferOf);
    extraction.kernel.addOutput(extraction.copy(id), plan_.buffers[target].order);
    const auto [entry, added] = known_.emplace(toText(extraction.kernel), plan_.kernels.size());
    if (added) plan_.kernels.push_back(std::move(extraction.kernel));
    extraction.launch.kernel = entry->second;
    extraction.launch.buffers.push_back(target);
    steps.emplace_back(std::move(extraction.launch));
  }

  // Returns the buffer of the result.
  int addScan(const Graph& graph, const Node& node, const std::vector<int>& bufferOf) {
    const auto inRows = [&](NodeId id) {
      if (std::ranges::is_sorted(plan_.buffers[bufferOf[id]].order)) return bufferOf[id];
      const int copy = addRowMajor(graph[id].type);
      addLaunch(graph, id, bufferOf, copy, plan_.steps);
      return copy;
    };
    const Graph& region = *node.regions[0];
    const auto addCursor = [&](size_t input) { return addRowMajor(region[region.inputs()[input].node].type); };
    const int initial = inRows(node.operands[0]);
    const int sequence = inRows(node.operands[1]);
    const int result = addRowMajor(node.type);
    const int state = addCursor(0);
    const int row = addCursor(1);
    const int next = addCursor(0);
    std::vector inputs{state, row};
    for (size_t i = 2; i < node.operands.size(); ++i) inputs.push_back(bufferOf[node.operands[i]]);
    const size_t start = plan_.steps.size();
    plan_.steps.push_back({SOL_STEP_SCAN, {initial, sequence, state, row, next, result}});
    addSteps(region, inputs, {next});
    plan_.steps[start].body = static_cast<int>(plan_.steps.size() - start - 1);
    return result;
  }

  const DeviceTraits& device_;
  Plan plan_;
  std::vector<Step> prepacking_;
  std::map<std::string, int> known_;
};

}  // namespace

Plan extractKernels(const Graph& graph, const DeviceTraits& device, const std::set<int>& frozen) {
  return Planner(device).run(graph, frozen);
}

Plan extractKernels(const Graph& network, const Stages& stages, const DeviceTraits& device) {
  return Planner(device).run(network, stages);
}

}  // namespace sol::ir
