#include "ir/passes/kernels/fused_graph.h"

namespace sol::ir {

FusedGraph::FusedGraph(const Graph& source, const DeviceTraits& device, const std::set<int>& frozenInputs)
    : device(device),
      graph(scheduleNodes(source, device)),
      cuts(fuse(graph, device, frozenInputs)),
      frozen(frozenNodes(graph, frozenInputs)),
      overwritten(overwrittenNodes(graph, device)),
      uses(useCounts(graph)),
      walks(graph),
      layouts(chooseLayouts(graph, device)) {
  std::vector<bool> isFixed = frozen;
  const auto fix = [&](NodeId id, const Axes& order) {
    if (!isFixed[id]) layouts[id] = order;
    isFixed[id] = true;
  };
  for (const Port& port : graph.inputs()) fix(port.node, port.order);
  for (const Port& port : graph.outputs()) fix(port.node, port.order);
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    if (isWriter(node) && overwritten[id] != kNoNode) fix(overwritten[id], layouts[id]);
    for (const NodeId operand : steppedOperandsOf(node)) fix(operand, axesBetween(0, graph[operand].type.rank()));
  }
}

NodeId FusedGraph::valueOf(NodeId root) const {
  if (device.simt && squeezes(graph, graph[root]) && graph[root].type.rank() <= 1) return graph[root].operands.front();
  if (graph[root].op != Op::Update) return root;
  NodeId value = UpdateView{graph[root]}.part();
  while (!isMaterialized(value) && squeezes(graph, graph[value])) value = graph[value].operands.front();
  return value;
}

Axes FusedGraph::axesOfValue(NodeId update) const {
  const Shape& part = graph[UpdateView{graph[update]}.part()].type.shape;
  int next = 0;
  return mapped(graph[valueOf(update)].type.shape, [&](const Size& size) {
    if (size == 1) return -1;
    while (part[next] == 1) ++next;
    return next++;
  });
}

Axes FusedGraph::orderOfValue(NodeId root) const {
  if (graph[root].op != Op::Update) return layouts[valueOf(root)];
  const Axes along = axesOfValue(root);
  const Axes position = inverse(layouts[root]);
  Axes order = axesBetween(0, static_cast<int>(along.size()));
  std::ranges::stable_sort(order, {}, [&](int axis) { return along[axis] < 0 ? -1 : position[along[axis]]; });
  return order;
}

std::set<FusedGraph::Read> FusedGraph::readsOf(NodeId root, const std::function<bool(const Node&)>& accepts) const {
  std::set<Read> reads;
  std::set<std::pair<NodeId, bool>> expanded;
  for (std::vector<Read> open{{valueOf(root), kNoNode, true, true}}; !open.empty();) {
    const Read read = open.back();
    open.pop_back();
    reads.insert(read);
    if ((read.id != root && isMaterialized(read.id)) || !expanded.emplace(read.id, read.aligned).second) continue;
    const Node& node = graph[read.id];
    for (const NodeId operand : std::span(node.operands).subspan(isWriter(node) ? 1 : 0))
      open.push_back({operand, read.id, read.aligned && accepts(node), read.aligned});
  }
  return reads;
}

std::set<NodeId> FusedGraph::sourcesOf(NodeId id) const {
  if (isMaterialized(id)) return {id};
  std::set<NodeId> sources;
  for (const Read& read : readsOf(id)) {
    if (isMaterialized(read.id)) sources.insert(read.id);
  }
  return sources;
}

}  // namespace sol::ir
