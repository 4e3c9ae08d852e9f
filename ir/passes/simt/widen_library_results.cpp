// Under autocast, each weight's gradient is such a matmul. This saves a launch for each, and a pass over it.
#include "ir/passes/passes.h"

namespace sol::ir {

Graph widenLibraryResults(const Graph& graph) {
  const std::vector<int> uses = useCounts(graph);
  std::set<NodeId> returned;
  for (const Port& port : graph.outputs()) returned.insert(port.node);
  return rewriteInformed(graph, [&](Graph& out, Node node, NodeId id) {
    const bool widens = node.op == Op::Cast && isAlias(out, node) && returned.contains(id) && uses[id] == 1;
    if (!widens || out[node.operands[0]].op != Op::Result || uses[graph[id].operands[0]] > 1)
      return out.add(std::move(node));
    Node call = out[out[node.operands[0]].operands[0]];
    if (call.op != Op::LibraryMatmul || call.operands.size() > 2 || node.type.rank() > 2)
      return out.add(std::move(node));
    call.attributes = {1};
    return addTuple(out, std::move(call)).front().id;
  });
}

}  // namespace sol::ir
