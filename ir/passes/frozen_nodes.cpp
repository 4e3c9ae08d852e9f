#include <algorithm>

#include "ir/passes/passes.h"

namespace sol::ir {

std::vector<bool> frozenNodes(const Graph& graph, const std::set<int>& frozen) {
  std::vector<bool> result(graph.size());
  for (NodeId id = 0; id < graph.size() && !frozen.empty(); ++id) {
    const Node& node = graph[id];
    const bool fixedSizes = std::ranges::all_of(node.type.shape, &Size::isConstant) &&
                            std::ranges::all_of(node.attributes, &Size::isConstant);
    if (!fixedSizes || node.isTuple() || node.op == Op::Update) continue;
    result[id] = node.op == Op::Input ? frozen.contains(positionOf(node))
                                      : std::ranges::all_of(node.operands, [&](NodeId x) { return result[x]; });
  }
  return result;
}

Graph withFrozenFirst(const Graph& graph, const std::set<int>& frozen) {
  const std::vector<bool> isFrozen = frozenNodes(graph, frozen);
  Axes order = axesBetween(0, graph.size());
  std::ranges::stable_partition(order, [&](NodeId id) { return isFrozen[id]; });
  return rewrite(graph, keepNode, order);
}

}  // namespace sol::ir
