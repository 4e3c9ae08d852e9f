#include "ir/passes/passes.h"

namespace sol::ir {

Graph decompose(const Graph& graph, const std::set<Op>& kept) {
  const auto operandsOf = [](Graph& out, const Node& node) {
    return mapped(node.operands, [&](NodeId id) { return Value{&out, id}; });
  };
  const Graph withoutTuples =
      rewriteTuples(graph, [&](Graph& out, const Node& node, NodeId) -> std::optional<std::vector<NodeId>> {
        const auto expand = infoOf(node.op).decomposeTuple;
        if (expand == nullptr || kept.contains(node.op)) return std::nullopt;
        return mapped(expand(node, operandsOf(out, node)), &Value::id);
      });
  Graph expanded = rewriteInformed(withoutTuples, [&](Graph& out, Node node, NodeId) {
    for (auto& region : node.regions) region = std::make_shared<const Graph>(decompose(*region, kept));
    const auto expand = infoOf(node.op).decompose;
    if (expand == nullptr || kept.contains(node.op)) return out.add(std::move(node));
    return expand(node, operandsOf(out, node)).id;
  });
  // A definition may use another composite.
  for (NodeId id = 0; id < expanded.size(); ++id) {
    if (infoOf(expanded[id].op).isComposite() && !kept.contains(expanded[id].op)) return decompose(expanded, kept);
  }
  return expanded;
}

}  // namespace sol::ir
