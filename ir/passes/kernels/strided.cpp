#include "ir/passes/kernels/strided.h"

namespace sol::ir {
namespace {

// Attention's kernels load this many bytes at once.
constexpr int kVectorBytes = 16;

std::optional<Shape> stridesAfterReshape(const Shape& from, const Shape& strides, const Shape& to) {
  Shape result(to.size());
  for (ReshapeGroup& group : reshapeGroups(from, to)) {
    std::erase_if(group.from, [&](int axis) { return from[axis] == 1; });
    for (size_t i = 1; i < group.from.size(); ++i) {
      if (strides[group.from[i - 1]] != strides[group.from[i]] * from[group.from[i]]) return std::nullopt;
    }
    Size stride = group.from.empty() ? 1 : strides[group.from.back()];
    for (size_t i = group.to.size(); i-- > 0;) {
      result[group.to[i]] = stride;
      stride = stride * to[group.to[i]];
    }
  }
  return result;
}

std::optional<Strided> viewOf(const Graph& graph, NodeId id, NodeId base, const Axes& order) {
  if (id == base) return denseView(graph, id, order);
  const Node& node = graph[id];
  std::optional<Strided> view = viewOf(graph, node.operands.front(), base, order);
  if (!view) return view;
  const Shape& from = graph[node.operands.front()].type.shape;
  if (node.op == Op::Permute) view->strides = pick(view->strides, axesOf(node));
  if (node.op == Op::Reshape) {
    const std::optional<Shape> strides = stridesAfterReshape(from, view->strides, node.type.shape);
    return strides ? std::optional(Strided{base, view->offset, *strides}) : std::nullopt;
  }
  for (size_t axis = 0; axis < from.size(); ++axis) {
    Size& stride = view->strides[axis];
    if (node.op == Op::Broadcast && from[axis] == 1) stride = 0;
    if (node.op != Op::Slice) continue;
    if (SliceView{node}.step(axis) < 0) return std::nullopt;
    view->offset = view->offset + SliceView{node}.start(axis) * stride;
    stride = stride * SliceView{node}.step(axis);
  }
  return view;
}

// Attention has four operands if one is a bias, and its gradient has seven.
bool isBias(const Node& call, size_t operand) { return operand == 3 && call.operands.size() % 3 == 1; }

bool isConvolution(const Node& call) { return call.op == Op::LibraryConv || call.op == Op::LibraryConvGradient; }

bool suitsMatmul(const Shape& shape, const Shape& strides) {
  const auto liesAlong = [&](size_t inner, size_t outer) {
    const bool rowsAreApart = shape[outer] == 1 || provablyNonNegative(strides[outer] - shape[inner]);
    return (shape[inner] == 1 || strides[inner] == 1) && rowsAreApart;
  };
  const size_t last = shape.size() - 1;
  return last == 0 ? strides[0] == 1 : liesAlong(last, last - 1) || liesAlong(last - 1, last);
}

bool suitsAttention(const Type& type, const Strided& view, bool mayRepeat) {
  const int width = mayRepeat || type.rank() < 4 ? 1 : kVectorBytes / bytesOf(type.dtype);
  bool suits = view.offset % width == 0 && (type.shape.back() == 1 || view.strides.back() == 1);
  for (int axis = 0; axis + 1 < type.rank(); ++axis)
    suits =
        suits && (type.shape[axis] == 1 || (view.strides[axis] % width == 0 && (mayRepeat || view.strides[axis] != 0)));
  return suits;
}

}  // namespace

NodeId baseOf(const Graph& graph, NodeId id, const std::function<bool(NodeId)>& stops) {
  while (graph[id].family() == Family::View && !(stops && stops(id))) id = graph[id].operands.front();
  return id;
}

Strided denseView(const Graph& graph, NodeId id, const Axes& order) {
  Strided view{id, 0, Shape(order.size())};
  Size stride = 1;
  for (size_t i = order.size(); i-- > 0;) {
    view.strides[order[i]] = stride;
    stride = stride * graph[id].type.shape[order[i]];
  }
  return view;
}

std::optional<Strided> viewForLibrary(const Graph& graph, const Node& call, size_t operand, NodeId base,
                                      const Axes& order) {
  const NodeId id = call.operands[operand];
  const Type& type = graph[id].type;
  std::optional<Strided> view = viewOf(graph, id, base, order);
  if (!view) return view;
  // PyTorch tells layouts apart by their strides, even by those of dimensions of size 1.
  const Shape dense = denseView(graph, id, layoutForLibrary(graph, call, operand)).strides;
  bool isDense = true;
  for (int axis = 0; axis < type.rank(); ++axis)
    isDense = isDense && (type.shape[axis] == 1 || view->strides[axis] == dense[axis]);
  if (isDense && (view->offset == 0 || call.op == Op::LibraryMatmul)) return Strided{base, view->offset, dense};
  if (isConvolution(call)) return std::nullopt;
  const bool suits = call.op == Op::LibraryMatmul ? suitsMatmul(type.shape, view->strides)
                                                  : suitsAttention(type, *view, isBias(call, operand));
  for (int axis = 0; axis < type.rank(); ++axis) {
    if (type.shape[axis] == 1) view->strides[axis] = dense[axis];
  }
  return suits ? view : std::nullopt;
}

Axes layoutForLibrary(const Graph& graph, const Node& call, size_t operand) {
  const int rank = graph[call.operands[operand]].type.rank();
  if (isConvolution(call)) return withAxisAt(rank, 1, rank - 1);
  const bool hasHeads = call.op != Op::LibraryMatmul && rank == 4 && !isBias(call, operand);
  return hasHeads ? Axes{0, 2, 1, 3} : axesBetween(0, rank);
}

}  // namespace sol::ir
