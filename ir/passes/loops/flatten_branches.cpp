// A branch in the plan makes the host wait for its condition, and nothing fuses across it. Computing both sides is
// quicker unless one has an anchor.
#include <algorithm>
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

bool isCheap(const std::shared_ptr<const Graph>& region) {
  const auto isAnchorAt = [&](NodeId id) { return isAnchor((*region)[id]); };
  return region->checks().empty() && std::ranges::none_of(axesBetween(0, region->size()), isAnchorAt);
}

std::optional<std::vector<NodeId>> flattenBranch(Graph& out, const Node& node, NodeId /*original*/) {
  if (node.op != Op::If || !std::ranges::all_of(node.regions, isCheap)) return std::nullopt;
  const auto arguments = std::span<const NodeId>(node.operands).subspan(1);
  std::vector<NodeId> results = inlineRegion(out, *node.regions[0], arguments);
  const std::vector<NodeId> otherwise = inlineRegion(out, *node.regions[1], arguments);
  for (size_t i = 0; i < results.size(); ++i)
    results[i] = select({&out, node.operands[0]}, Value{&out, results[i]}, Value{&out, otherwise[i]}).id;
  return results;
}

}  // namespace

Graph flattenBranches(const Graph& graph) {
  return rewriteTuples(withEachRegion(graph, flattenBranches), flattenBranch);
}

}  // namespace sol::ir
