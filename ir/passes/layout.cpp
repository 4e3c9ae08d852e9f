// Contractions get the layout that the device wants, and everything else follows its operands.
#include <algorithm>

#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// Where a layout came from. An operator with several operands follows the one with the best reason.
enum class Reason : uint8_t { None, RowMajorInput, Input, Contraction };

struct Choice {
  Axes order;
  Reason reason = Reason::None;
};

// Takes `axis` out of row-major order, and puts it at `position`.
Axes withAxisAt(int rank, int axis, int position) {
  Axes order = axesBetween(0, rank);
  order.erase(order.begin() + axis);
  order.insert(order.begin() + position, axis);
  return order;
}

// Features outermost, so that the vector lanes run over pixels or tokens and the weights can be read in place.
Axes featureMajor(const Graph& graph, const Node& node) {
  const int rank = node.type.rank();
  if (node.op == Op::Matmul) return withAxisAt(rank, rank - 1, graph[node.operands[1]].type.rank() - 2);
  // Head and width outermost: merging the heads then yields a feature-major tensor with no copy.
  if (node.op == Op::Attention) return rank == 4 ? Axes{1, 3, 0, 2} : withAxisAt(rank, rank - 1, rank - 2);
  if (node.op == Op::AttentionGradient) return rank == 5 ? Axes{0, 2, 4, 1, 3} : withAxisAt(rank, rank - 1, rank - 2);
  return withAxisAt(rank, 1, 0);
}

Axes throughReshape(const Shape& from, const Axes& order, const Shape& to) {
  const Axes position = inverse(order);
  const auto innermost = [&](const ReshapeGroup& group) {
    int found = -1;
    for (const int axis : group.from) found = from[axis] == 1 ? found : std::max(found, position[axis]);
    return found;
  };
  std::vector<ReshapeGroup> groups = reshapeGroups(from, to);
  std::ranges::stable_sort(groups, {}, innermost);
  Axes result;
  for (const ReshapeGroup& group : groups) result.insert(result.end(), group.to.begin(), group.to.end());
  return result;
}

// Where an axis of one element stands in a layout means nothing, until it is padded. It then goes where row-major order
// has it among its neighbours.
Axes withUnitAxesSettled(const Shape& shape, Axes order) {
  std::erase_if(order, [&](int axis) { return shape[axis] == 1; });
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] != 1) continue;
    const auto before = std::find_if(order.rbegin(), order.rend(), [&](int other) { return other < axis; });
    order.insert(before == order.rend() ? std::ranges::min_element(order) : before.base(), axis);
  }
  return order;
}

Choice choose(const Graph& graph, const Node& node, const std::vector<Choice>& chosen, const DeviceTraits& device) {
  Choice best{axesBetween(0, node.type.rank())};
  if (node.op == Op::Input) {
    const Axes& order = graph.inputs()[node.attributes[0].constant()].order;
    return {order, order == best.order ? Reason::RowMajorInput : Reason::Input};
  }
  if (node.family() == Family::Leaf || node.op == Op::Broadcast || node.op == Op::Gather || node.op == Op::Recur ||
      node.op == Op::ConvGradient)
    return best;
  if (node.family() == Family::Contraction) {
    return {device.featureMajor ? featureMajor(graph, node) : best.order, Reason::Contraction};
  }
  const Choice& first = chosen[node.operands[0]];
  if (node.op == Op::Reshape) {
    return {throughReshape(graph[node.operands[0]].type.shape, first.order, node.type.shape), first.reason};
  }
  if (node.op == Op::Pad && first.reason != Reason::None) {
    return {withUnitAxesSettled(graph[node.operands[0]].type.shape, first.order), first.reason};
  }
  if (node.op == Op::Permute) {
    const Axes renamed = inverse(axesOf(node.attributes));
    for (size_t i = 0; i < first.order.size(); ++i) best.order[i] = renamed[first.order[i]];
    return {best.order, first.reason};
  }
  for (const NodeId operand : node.operands) {
    if (graph[operand].type.rank() == node.type.rank() && chosen[operand].reason > best.reason) best = chosen[operand];
  }
  return best;
}

}  // namespace

std::vector<Axes> chooseLayouts(const Graph& graph, const DeviceTraits& device) {
  std::vector<Choice> chosen;
  chosen.reserve(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) chosen.push_back(choose(graph, graph[id], chosen, device));

  // Feature-major attention reads its bias along the queries.
  for (NodeId id = 0; id < graph.size() && device.featureMajor; ++id) {
    if (graph[id].op != Op::Attention && graph[id].op != Op::AttentionGradient) continue;
    NodeId bias = graph[id].operands[4];
    if (graph[bias].op == Op::Broadcast) bias = graph[bias].operands[0];
    const int rank = graph[bias].type.rank();
    if (chosen[bias].reason == Reason::None) chosen[bias].order = withAxisAt(rank, rank - 1, rank - 2);
  }

  // A scatter starts by copying its base, as when tied weights get one gradient from a product and one from a look-up.
  for (const Port& port : graph.outputs()) {
    if (graph[port.node].family() != Family::Scatter) continue;
    if (const NodeId base = graph[port.node].operands[0]; graph[base].op == Op::Matmul) chosen[base].order = port.order;
  }

  std::vector<Axes> layouts;
  layouts.reserve(chosen.size());
  for (Choice& choice : chosen) layouts.push_back(std::move(choice.order));
  return layouts;
}

}  // namespace sol::ir
