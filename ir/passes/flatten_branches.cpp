#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

NodeId flattenBranch(Graph& out, Node node) {
  if (node.op != Op::Branch) return out.add(std::move(node));
  const auto arguments = std::span<const NodeId>(node.operands).subspan(1);
  const NodeId taken = inlineRegion(out, *node.regions[0], arguments, flattenBranch);
  const NodeId otherwise = inlineRegion(out, *node.regions[1], arguments, flattenBranch);
  return select({&out, node.operands[0]}, Value{&out, taken}, Value{&out, otherwise}).id;
}

}  // namespace

Graph flattenBranches(const Graph& graph) { return rewrite(graph, flattenBranch); }

}  // namespace sol::ir
