#include "ir/passes/activity.h"
#include "ir/passes/passes.h"

namespace sol::ir {

Graph saveAttentionStatistics(const Graph& graph, const DeviceTraits& device) {
  if (!device.composites.contains(Op::AttentionForward)) return graph;
  Activity activity(graph);
  return rewriteInformed(graph, [&](Graph& out, Node node, NodeId id) {
    if (node.op != Op::Attention || !activity.of(id)) return out.add(std::move(node));
    out.setCheckpoint(node.checkpoint);
    node.op = Op::AttentionForward;
    const NodeId output = addTuple(out, std::move(node)).front().id;
    out.setCheckpoint(0);
    return output;
  });
}

}  // namespace sol::ir
