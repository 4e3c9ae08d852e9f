// Contractions get the layout that the device wants, and everything else follows its operands.
#include <algorithm>
#include <cmath>

#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// Idle lanes may multiply a network's arithmetic by this much before lanes over pixels or tokens do better.
constexpr double kMostIdling = 1.4;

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

// Features innermost, so that the vector lanes run over them.
Axes featureMinor(const Node& node) {
  const int rank = node.type.rank();
  if (node.op == Op::Attention && rank == 4) return {0, 2, 1, 3};
  return node.op == Op::Matmul || node.op == Op::Attention ? axesBetween(0, rank) : withAxisAt(rank, 1, rank - 1);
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

// Whether it is a gather that takes whole runs of a contraction's features, as resizing a picture does.
bool keepsInnermostAxis(const Graph& graph, const Node& node, const std::vector<Choice>& chosen) {
  if (node.op != Op::Gather || graph[node.operands[0]].type.rank() != node.type.rank()) return false;
  const Choice& source = chosen[node.operands[0]];
  const Node& coordinate = graph[node.operands[source.order.back() + 1]];
  return source.reason == Reason::Contraction && coordinate.op == Op::Iota &&
         coordinate.attributes.front() == source.order.back();
}

Choice choose(const Graph& graph, const Node& node, const std::vector<Choice>& chosen, const DeviceTraits& device) {
  Choice best{axesBetween(0, node.type.rank())};
  if (node.op == Op::Input) {
    const Axes& order = graph.inputs()[node.attributes[0].constant()].order;
    return {order, order == best.order ? Reason::RowMajorInput : Reason::Input};
  }
  if (device.featureBlock > 0 && keepsInnermostAxis(graph, node, chosen)) return chosen[node.operands[0]];
  if (node.family() == Family::Leaf || node.op == Op::Broadcast || node.op == Op::Gather || node.op == Op::Recur ||
      node.op == Op::ConvGradient || node.op == Op::Pack)
    return best;
  if (node.family() == Family::Contraction) {
    if (device.featureBlock > 0) return {featureMinor(node), Reason::Contraction};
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

bool suitsFeatureLanes(const Graph& graph, int block) {
  double work = 0;
  double withIdleLanes = 0;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    // Group norm's sums would each take a few lanes of many vectors.
    if (node.op == Op::Normalize && node.attributes.size() > 1 && node.attributes.front() == 2 &&
        graph[node.operands[0]].op == Op::Reshape && node.type.shape[2] % block != 0)
      return false;
    if (node.op != Op::Conv && node.op != Op::Matmul) continue;
    const Shape& weights = graph[node.operands[1]].type.shape;
    const bool conv = node.op == Op::Conv;
    const Size groups = conv && weights[0] != node.attributes.back() ? node.attributes.back() : 1;
    const Size features = conv ? weights[0] / groups : weights.back();
    const Size depth = conv ? product(std::span(weights).subspan(1)) : weights.end()[-2];
    const double own = static_cast<double>(product(node.type.shape).nominal()) * static_cast<double>(depth.nominal());
    const auto used = static_cast<double>(features.isConstant() ? std::max<int64_t>(features.constant(), 1) : block);
    work += own;
    withIdleLanes += own * std::ceil(used / block) * block / used;
  }
  return withIdleLanes <= kMostIdling * work;
}

std::vector<Axes> chooseLayouts(const Graph& graph, const DeviceTraits& device) {
  std::vector<Choice> chosen;
  chosen.reserve(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) chosen.push_back(choose(graph, graph[id], chosen, device));

  // Attention reads its bias along the queries.
  for (NodeId id = 0; id < graph.size() && (device.featureMajor || device.featureBlock > 0); ++id) {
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
