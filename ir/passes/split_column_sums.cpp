// A sum down the columns of a tensor, such as batch norm's in channels-last layout, has only as many tasks as vectors
// of columns, and each of those strides through all of memory. So it becomes two sums: one over each part, which is an
// image or a line and lies in one piece, and a small one over the parts.
//
// The squares around a mean would still take a second pass over memory. So each part has them around its own mean,
// while it is in the cache, and they are merged as in Chan, Golub and LeVeque, "Updating formulae and a pairwise
// algorithm for computing sample variances", 1979.
#include <algorithm>

#include "ir/library/layers.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// The rows of a part, unless one dimension has more. With fewer, the second sum would not be small.
constexpr int64_t kLongestPart = 256;
constexpr int64_t kShortestPart = 12;

// Variable sizes count as large. To split a short sum costs a launch, and not to split a long one costs far more.
int64_t expected(const Size& size) {
  constexpr int64_t kVariableSize = 128;
  return size.substitute([](const Size::Atom&) { return Size(kVariableSize); }).constant();
}

// The reduced axes that lie inside one part, or none if the reduction stays whole.
Axes axesOfPart(const Node& reduction, const Shape& shape, Axes order) {
  const auto isReduced = [&](int axis) { return std::ranges::count(reduction.attributes, Size(axis)) > 0; };
  std::erase_if(order, [&](int axis) { return shape[axis] == 1; });
  if (order.empty() || isReduced(order.back()) || !isFloat(reduction.type.dtype)) return {};
  std::erase_if(order, std::not_fn(isReduced));
  while (order.size() > 1 && expected(product(pick(shape, order))) > kLongestPart) order.erase(order.begin());
  const Size length = product(pick(shape, order));
  const Size whole = product(pick(shape, axesOf(reduction)));
  if (length == whole || expected(length) < kShortestPart || !provablyLess(0, whole)) return {};
  std::ranges::sort(order);
  return order;
}

// What a broadcast spreads, if that has this shape.
std::optional<Value> spreadFrom(Graph& graph, NodeId id, const Shape& shape) {
  if (graph[id].op != Op::Broadcast || graph[graph[id].operands[0]].type.shape != shape) return std::nullopt;
  return Value{&graph, graph[id].operands[0]};
}

// The sum of ((x - centre) * scale)^2, in which no pass over x waits for the centre.
Value mergedSquares(Value x, Value centre, Value scale, const Axes& axes, const Axes& part) {
  const Value origin = firstAlong(x, axes);
  const Moments own = momentsFrom(origin, x, part);
  const Value isFar = less(own.scale, 1);
  const Value ofNear = reduce(Op::ReduceSum, select(isFar, 0, own.scaledVariance), axes);
  const Value ofFar = reduce(Op::ReduceSum, select(isFar, own.scaledVariance, 0), axes);
  const Value farScale = scale / kScaleOfFarRows;
  const Value gap = (origin - centre + mean(x - origin, part)) * scale;
  const Value count = cast(extent(*x.graph, product(pick(x.shape(), part))), x.dtype());
  return (ofNear * scale * scale + ofFar * farScale * farScale + reduce(Op::ReduceSum, gap * gap, axes)) * count;
}

Value inTwoSums(Graph& graph, const Node& sum, const Axes& part) {
  if (const std::optional<NodeId> centred = centredIn(graph, sum)) {
    const Node& scaled = graph[graph[sum.operands[0]].operands[0]];
    const std::optional<Value> scale = spreadFrom(graph, scaled.operands[1], sum.type.shape);
    const std::optional<Value> centre = spreadFrom(graph, graph[scaled.operands[0]].operands[1], sum.type.shape);
    if (scale && centre) return mergedSquares({&graph, *centred}, *centre, *scale, axesOf(sum), part);
  }
  return reduce(Op::ReduceSum, reduce(Op::ReduceSum, {&graph, sum.operands[0]}, part), axesOf(sum));
}

// Replaces each node of that operator which has parts.
Graph withParts(const Graph& graph, const DeviceTraits& device, Op op,
                const std::function<Value(Graph& out, const Node& node, const Axes& part)>& replacement) {
  const std::vector<Axes> layouts = chooseLayouts(graph, device);
  return rewriteInformed(graph, [&](Graph& out, const Node& node, NodeId id) {
    if (node.op != op) return out.add(node);
    const NodeId operand = graph[id].operands.front();
    const Axes part = axesOfPart(node, graph[operand].type.shape, layouts[operand]);
    return part.empty() ? out.add(node) : replacement(out, node, part).id;
  });
}

}  // namespace

Graph splitColumnSums(const Graph& graph, const DeviceTraits& device) {
  const Graph inSums = withParts(graph, device, Op::Normalize, [](Graph& out, const Node& node, const Axes&) {
    return normalized({&out, node.operands[0]}, {&out, node.operands[1]}, axesOf(node));
  });
  return withParts(inSums, device, Op::ReduceSum, inTwoSums);
}

}  // namespace sol::ir
