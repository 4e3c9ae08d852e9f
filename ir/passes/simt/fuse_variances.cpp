// momentsOf() sums the squares around a mean that it has to find first. Along rows that costs nothing, because a row
// stays in registers. Along columns it is a second pass over the whole tensor.
#include <algorithm>
#include "ir/library/layers.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

bool reducesColumns(const Node& sum, const Shape& shape, Axes order) {
  std::erase_if(order, [&](int axis) { return shape[axis] == 1; });
  return !order.empty() && std::ranges::count(sum.attributes, Size(order.back())) == 0;
}

}  // namespace

Graph fuseVariances(const Graph& graph, const DeviceTraits& device) {
  const std::vector<Axes> layouts = chooseLayouts(graph, device);
  return rewriteInformed(graph, [&](Graph& out, const Node& node, NodeId id) {
    const NodeId kept = out.add(node);
    const std::optional<NodeId> source = centredIn(graph, graph[id]);
    const std::optional<NodeId> centred = centredIn(out, node);
    if (!source || !centred || !reducesColumns(node, graph[*source].type.shape, layouts[*source])) return kept;
    // Equal nodes are one node, so building the variance again shows whether this is its sum.
    const Value x{&out, *centred};
    const Moments moments = momentsOf(x, axesOf(node));
    if (moments.scaledVariance.node().operands.front() != kept) return kept;
    return (make(Op::ReduceSquares, {x}, node.attributes) * moments.scale * moments.scale).id;
  });
}

}  // namespace sol::ir
