#include <algorithm>

#include "ir/passes/passes.h"
#include "ir/text.h"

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
      const bool parameter = buffer < plan_.inputs && graph_.inputs()[buffer].parameter;
      return copies_[id] = kernel.addInput(node.type, plan_.buffers[buffer].order, parameter);
    }
    for (NodeId& operand : node.operands) operand = copy(operand);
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
  std::map<NodeId, NodeId> copies_;
  std::map<int, int> symbols_;
};

}  // namespace

Plan extractKernels(const Graph& graph, const std::vector<bool>& stored, const std::vector<Axes>& layouts) {
  Plan plan;
  plan.inputs = static_cast<int>(graph.inputs().size());
  plan.outputs = static_cast<int>(graph.outputs().size());
  plan.assumptions.assign(graph.assumptions().begin(), graph.assumptions().end());
  const auto addBuffer = [&](NodeId id, const Axes& order) {
    plan.buffers.push_back({graph[id].type, order});
    return static_cast<int>(plan.buffers.size()) - 1;
  };

  std::vector<int> bufferOf(graph.size(), kNowhere);
  for (const Port& port : graph.inputs()) bufferOf[port.node] = addBuffer(port.node, port.order);
  // The buffers that each node fills. After the first, its kernel is a plain copy.
  std::vector<std::vector<int>> targets(graph.size());
  for (const Port& port : graph.outputs()) targets[port.node].push_back(addBuffer(port.node, port.order));

  std::map<std::string, int> known;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (stored[id] && bufferOf[id] == kNowhere && targets[id].empty()) targets[id] = {addBuffer(id, layouts[id])};
    for (const int target : product(graph[id].type.shape) == 0 ? std::vector<int>() : targets[id]) {
      Extraction extraction(graph, plan, bufferOf);
      extraction.kernel.addOutput(extraction.copy(id), plan.buffers[target].order);
      const auto [entry, added] = known.emplace(toText(extraction.kernel), plan.kernels.size());
      if (added) plan.kernels.push_back(std::move(extraction.kernel));
      extraction.launch.kernel = entry->second;
      extraction.launch.buffers.push_back(target);
      plan.steps.emplace_back(std::move(extraction.launch));
      bufferOf[id] = target;
    }
    if (!targets[id].empty()) bufferOf[id] = targets[id].front();
    if (std::ranges::find(graph.checks(), id) != graph.checks().end()) plan.steps.emplace_back(Check{bufferOf[id]});
  }
  return plan;
}

}  // namespace sol::ir
