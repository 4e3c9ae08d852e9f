#include <algorithm>

#include "ir/passes/passes.h"
#include "ir/text.h"

namespace sol::ir {
namespace {

constexpr int kNowhere = -1;

// Copies into one kernel a node and all that it needs, down to the nodes that are already in buffers.
class Extraction {
 public:
  Extraction(const Graph& graph, const Plan& plan, const std::vector<int>& bufferOf, const std::set<int>& parameters)
      : graph_(graph), plan_(plan), bufferOf_(bufferOf), parameters_(parameters) {}

  NodeId copy(NodeId id) {
    if (const auto found = copies_.find(id); found != copies_.end()) return found->second;
    Node node = graph_[id];
    if (const int buffer = bufferOf_[id]; buffer != kNowhere) {
      launch.buffers.push_back(buffer);
      renumber(node.type.shape);
      return copies_[id] = kernel.addInput(node.type, plan_.buffers[buffer].order, parameters_.contains(buffer));
    }
    for (NodeId& operand : node.operands) operand = copy(operand);
    node.checkpoint = 0;
    renumber(node.attributes);
    renumber(node.type.shape);
    return copies_[id] = kernel.add(std::move(node));
  }

  Kernel kernel;
  Launch launch{};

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
  const std::set<int>& parameters_;
  std::map<NodeId, NodeId> copies_;
  std::map<int, int> symbols_;
};

class Planner {
 public:
  explicit Planner(const DeviceTraits& device) : device_(device) {}

  Plan run(const Graph& network) {
    std::vector<int> inputs;
    std::vector<int> outputs;
    for (const Port& port : network.inputs()) inputs.push_back(addBuffer(network[port.node].type, port.order));
    for (const Port& port : network.outputs()) outputs.push_back(addBuffer(network[port.node].type, port.order));
    begin(network, outputs.size());
    addSteps(network, inputs, outputs);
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
    for (int i = 0; i < plan_.inputs; ++i) {
      if (network.inputs()[i].parameter) parameters_.insert(i);
    }
  }

  int addBuffer(const Type& type, const Axes& order) {
    plan_.buffers.push_back({type, order});
    return static_cast<int>(plan_.buffers.size()) - 1;
  }
  int addRowMajor(const Type& type) { return addBuffer(type, axesBetween(0, type.rank())); }

  void addSteps(const Graph& graph, const std::vector<int>& inputs, const std::vector<int>& outputs) {
    const std::vector<bool> stored = fuse(graph, device_);
    const std::vector<Axes> layouts = chooseLayouts(graph, device_);
    std::vector<int> bufferOf(graph.size(), kNowhere);
    for (size_t i = 0; i < inputs.size(); ++i) bufferOf[graph.inputs()[i].node] = inputs[i];
    // The buffers that each node fills. After the first, its kernel is a plain copy.
    std::vector<std::vector<int>> targets(graph.size());
    for (size_t i = 0; i < outputs.size(); ++i) targets[graph.outputs()[i].node].push_back(outputs[i]);

    for (NodeId id = 0; id < graph.size(); ++id) {
      if (stored[id] && graph[id].op == Op::Recur) bufferOf[id] = addRepeat(graph, graph[id], bufferOf);
      if (stored[id] && bufferOf[id] == kNowhere && targets[id].empty()) {
        targets[id] = {addBuffer(graph[id].type, layouts[id])};
      }
      for (const int target : targets[id]) {
        addLaunch(graph, id, bufferOf, target);
        bufferOf[id] = targets[id].front();
      }
      if (std::ranges::find(graph.checks(), id) != graph.checks().end()) plan_.steps.emplace_back(Check{bufferOf[id]});
    }
  }

  void addLaunch(const Graph& graph, NodeId id, const std::vector<int>& bufferOf, int target) {
    if (product(graph[id].type.shape) == 0) return;
    Extraction extraction(graph, plan_, bufferOf, parameters_);
    extraction.kernel.addOutput(extraction.copy(id), plan_.buffers[target].order);
    const auto [entry, added] = known_.emplace(toText(extraction.kernel), plan_.kernels.size());
    if (added) plan_.kernels.push_back(std::move(extraction.kernel));
    extraction.launch.kernel = entry->second;
    extraction.launch.buffers.push_back(target);
    plan_.steps.emplace_back(std::move(extraction.launch));
  }

  // Returns the buffer of the result.
  int addRepeat(const Graph& graph, const Node& node, const std::vector<int>& bufferOf) {
    const auto inRows = [&](NodeId id) {
      if (std::ranges::is_sorted(plan_.buffers[bufferOf[id]].order)) return bufferOf[id];
      const int copy = addRowMajor(graph[id].type);
      addLaunch(graph, id, bufferOf, copy);
      return copy;
    };
    const Graph& region = *node.regions[0];
    const auto addCursor = [&](size_t input) { return addRowMajor(region[region.inputs()[input].node].type); };
    Repeat repeat{0,
                  inRows(node.operands[0]),
                  inRows(node.operands[1]),
                  addRowMajor(node.type),
                  addCursor(0),
                  addCursor(1),
                  addCursor(0)};
    std::vector inputs{repeat.state, repeat.item};
    for (size_t i = 2; i < node.operands.size(); ++i) inputs.push_back(bufferOf[node.operands[i]]);
    const auto start = std::ssize(plan_.steps);
    addSteps(region, inputs, {repeat.next});
    repeat.steps = static_cast<int>(std::ssize(plan_.steps) - start);
    plan_.steps.insert(plan_.steps.begin() + start, repeat);
    return repeat.result;
  }

  const DeviceTraits& device_;
  Plan plan_;
  std::set<int> parameters_;
  std::map<std::string, int> known_;
};

}  // namespace

Plan extractKernels(const Graph& graph, const DeviceTraits& device) { return Planner(device).run(graph); }

Plan extractKernels(const Graph& network, const Stages& stages, const DeviceTraits& device) {
  return Planner(device).run(network, stages);
}

}  // namespace sol::ir
