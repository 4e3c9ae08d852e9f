#include "ir/passes/passes.h"

namespace sol::ir {

Graph removeDeadCode(const Graph& graph) {
  std::vector<NodeId> roots = graph.checks();
  for (const Port& port : graph.outputs()) roots.push_back(port.node);

  // An explicit stack, because networks are deep.
  std::vector<NodeId> order;
  std::vector<bool> seen(graph.size());
  std::vector<std::pair<NodeId, size_t>> path;
  const auto enter = [&](NodeId id) {
    if (!seen[id]) path.emplace_back(id, 0);
    seen[id] = true;
  };
  for (const NodeId root : roots) {
    for (enter(root); !path.empty();) {
      auto& [id, next] = path.back();
      if (next < graph[id].operands.size()) {
        enter(graph[id].operands[next++]);
      } else {
        order.push_back(id);
        path.pop_back();
      }
    }
  }

  const Rule keep = [](Graph& out, Node node) {
    for (auto& region : node.regions) region = std::make_shared<const Graph>(removeDeadCode(*region));
    return out.add(std::move(node));
  };
  return rewrite(graph, keep, order);
}

}  // namespace sol::ir
