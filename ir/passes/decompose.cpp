#include "ir/passes/passes.h"

namespace sol::ir {

Graph decompose(const Graph& graph, const std::set<Op>& kept) {
  return rewrite(graph, [&](Graph& out, Node node) {
    const OpInfo& info = infoOf(node.op);
    if (!info.isComposite() || kept.contains(node.op)) return out.add(std::move(node));
    return info.decompose(node, mapped(node.operands, [&](NodeId id) { return Value{&out, id}; })).id;
  });
}

}  // namespace sol::ir
