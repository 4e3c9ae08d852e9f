// Contractions get the layout that the device wants, and everything else follows its operands.
#include <algorithm>
#include <cmath>

#include "ir/passes/kernels/in_place.h"
#include "ir/passes/kernels/strided.h"

namespace sol::ir {
namespace {

// Channels-last is chosen unless idle vector lanes would multiply the network's arithmetic by more than this.
constexpr double kMostIdling = 1.4;

// Where a layout came from. An operator with several operands follows the one with the best reason.
enum class Reason : uint8_t { None, RowMajorInput, Input, Contraction };

struct Choice {
  Axes order;
  Reason reason = Reason::None;
};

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

// The place of an axis of size 1 in a layout matters only once that axis is padded. This moves each such axis to where
// row-major order has it among its neighbours, or if `adjoins`, next to the axis before it.
Axes withUnitAxesSettled(const Shape& shape, Axes order, bool adjoins) {
  std::erase_if(order, [&](int axis) { return shape[axis] == 1; });
  for (int axis = 0; axis < std::ssize(shape); ++axis) {
    if (shape[axis] != 1) continue;
    const auto before = std::find_if(order.rbegin(), order.rend(),
                                     [&](int other) { return adjoins ? other == axis - 1 : other < axis; });
    order.insert(before == order.rend() ? std::ranges::min_element(order) : before.base(), axis);
  }
  return order;
}

// Whether it is a gather that leaves the innermost axis of a contraction's result whole, as resizing an image does.
bool keepsInnermostAxis(const Graph& graph, const Node& node, const std::vector<Choice>& chosen) {
  if (node.op != Op::Gather || graph[node.operands[0]].type.rank() != node.type.rank()) return false;
  const Choice& source = chosen[node.operands[0]];
  const Node& coordinate = graph[node.operands[source.order.back() + 1]];
  return source.reason == Reason::Contraction && coordinate.op == Op::Iota && axisOf(coordinate) == source.order.back();
}

// The layout that a library is expected to give its result. If it gives another, the client copies the result.
Axes layoutOfCalled(const Graph& graph, const Node& result, const std::vector<Choice>& chosen) {
  const Node& call = graph[result.operands.front()];
  const int rank = result.type.rank();
  if (call.op == Op::LibraryMatmul || rank < 4 || numberOf(result) == 3) return axesBetween(0, rank);
  Axes usual = layoutForLibrary(graph, call, 0);
  if (call.op == Op::LibraryConv || call.op == Op::LibraryConvGradient) return usual;
  const Axes& ofOperand = chosen[call.operands[numberOf(result)]].order;
  return std::ranges::is_sorted(ofOperand) ? ofOperand : usual;
}

// Gives the tensor behind a call's operand a layout that spares a copy, if a kernel makes that tensor.
void suitLibrary(const Graph& graph, const Node& call, size_t operand, std::vector<Choice>& chosen) {
  const NodeId base = baseOf(graph, call.operands[operand]);
  const bool isGiven = graph[base].op == Op::Input || graph[base].op == Op::Result || isWriter(graph[base]);
  if (isGiven || viewForLibrary(graph, call, operand, base, chosen[base].order)) return;
  Axes order = layoutForLibrary(graph, call, operand);
  for (NodeId id = call.operands[operand]; id != base; id = graph[id].operands.front()) {
    const Node& view = graph[id];
    if (view.op == Op::Reshape) order = throughReshape(view.type.shape, order, graph[view.operands[0]].type.shape);
    if (view.op == Op::Permute) order = axesOf(pick(view.attributes, order));
  }
  if (viewForLibrary(graph, call, operand, base, order)) chosen[base].order = order;
}

Choice choose(const Graph& graph, const Node& node, const std::vector<Choice>& chosen, const DeviceTraits& device) {
  Choice best{axesBetween(0, node.type.rank())};
  if (node.op == Op::Input) {
    const Axes& order = graph.portOf(node).order;
    return {order, order == best.order ? Reason::RowMajorInput : Reason::Input};
  }
  if (device.channelBlock > 0 && keepsInnermostAxis(graph, node, chosen)) return chosen[node.operands[0]];
  if (node.isTuple()) return best;
  // Attention's gradients are laid out as its output is. Its statistics, and the results of loops, are row-major.
  if (node.op == Op::Result) {
    Node like = graph[node.operands.front()];
    if (like.family() == Family::Library) return {layoutOfCalled(graph, node, chosen), Reason::Contraction};
    if (!isAttention(like) || like.op == Op::PartialAttention ||
        (like.op == Op::AttentionForward && numberOf(node) > 0))
      return best;
    like.op = Op::Attention;
    like.type = node.type;
    return choose(graph, like, chosen, device);
  }
  const OpInfo& info = infoOf(node.op);
  if (info.layout == LayoutRule::RowMajor) return best;
  if (info.layout == LayoutRule::Device) {
    const bool channelsLast = device.channelBlock > 0;
    const bool cares = channelsLast || device.channelsFirst;
    return {cares ? info.channelLayout(graph, node, channelsLast) : best.order, Reason::Contraction};
  }
  const Choice& first = chosen[node.operands[0]];
  if (node.op == Op::Reshape) {
    return {throughReshape(graph[node.operands[0]].type.shape, first.order, node.type.shape), first.reason};
  }
  if (node.op == Op::Pad && first.reason != Reason::None) {
    return {
        withUnitAxesSettled(graph[node.operands[0]].type.shape, first.order, device.simt || device.channelBlock > 0),
        first.reason};
  }
  if (node.op == Op::Permute) {
    const Axes renamed = inverse(axesOf(node));
    for (size_t i = 0; i < first.order.size(); ++i) best.order[i] = renamed[first.order[i]];
    return {best.order, first.reason};
  }
  for (const NodeId operand : node.operands) {
    if (graph[operand].type.rank() == node.type.rank() && chosen[operand].reason > best.reason) best = chosen[operand];
  }
  return best;
}

}  // namespace

bool suitsChannelsLast(const Graph& graph, int block) {
  double work = 0;
  double withIdleLanes = 0;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const bool isGroupNorm = node.op == Op::Normalize && axesOf(node).size() > 1 && axesOf(node).front() == 2 &&
                             graph[node.operands[0]].op == Op::Reshape;
    // Its sums would each take a few lanes of many vectors.
    if (isGroupNorm && node.type.shape[2] % block != 0) return false;
    if (node.op != Op::Conv && node.op != Op::Matmul) continue;
    const Shape& weights = graph[node.operands[1]].type.shape;
    const bool conv = node.op == Op::Conv;
    const Size groups = conv && weights[0] != ConvView{node}.groups() ? ConvView{node}.groups() : 1;
    const Size features = conv ? weights[0] / groups : weights.back();
    const Size depth = conv ? product(std::span(weights).subspan(1)) : weights[weights.size() - 2];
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
  std::set<NodeId> stepped;
  for (NodeId id = 0; id < graph.size(); ++id)
    std::ranges::copy(steppedOperandsOf(graph[id]), std::inserter(stepped, stepped.end()));
  for (NodeId id = 0; id < graph.size(); ++id) {
    const bool isRowMajor = stepped.contains(id) && graph[id].op != Op::Input;
    chosen.push_back(isRowMajor ? Choice{axesBetween(0, graph[id].type.rank())}
                                : choose(graph, graph[id], chosen, device));
    for (size_t i = 0; graph[id].family() == Family::Library && i < graph[id].operands.size(); ++i)
      suitLibrary(graph, graph[id], i, chosen);
  }

  // Attention reads its bias along the queries.
  for (NodeId id = 0; id < graph.size() && (device.channelsFirst || device.channelBlock > 0); ++id) {
    if (!isAttention(graph[id])) continue;
    NodeId bias = graph[id].operands[AttentionView::kBias];
    if (graph[bias].op == Op::Broadcast) bias = graph[bias].operands[0];
    const int rank = graph[bias].type.rank();
    if (chosen[bias].reason == Reason::None && graph[id].op != Op::PartialAttention)
      chosen[bias].order = withAxisAt(rank, rank - 1, rank - 2);
  }

  // A scatter starts by copying its base, as when tied weights get one gradient from a matmul and one from a look-up.
  for (const Port& port : graph.outputs()) {
    if (graph[port.node].family() != Family::Scatter) continue;
    if (const NodeId base = graph[port.node].operands[0]; graph[base].op == Op::Matmul) chosen[base].order = port.order;
  }

  return mapped(chosen, &Choice::order);
}

}  // namespace sol::ir
