#include "ir/composites.h"
#include "ir/passes/passes.h"

namespace sol::ir {

Graph decompose(const Graph& graph, const std::set<Op>& kept) {
  return rewrite(graph, [&](Graph& out, Node node) {
    return infoOf(node.op).composite && !kept.contains(node.op) ? expandComposite(out, node) : out.add(std::move(node));
  });
}

}  // namespace sol::ir
