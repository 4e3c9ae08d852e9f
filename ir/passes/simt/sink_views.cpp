#include <algorithm>
#include "ir/library/calls.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// A sum over a reshaped tensor, as a sum over the tensor itself. Nothing if the reshape mixes summed and kept axes.
std::optional<Value> sumBeforeReshape(Graph& graph, const Node& sum) {
  const Node& view = graph[sum.operands.front()];
  if (view.op != Op::Reshape) return std::nullopt;
  const Value source{&graph, view.operands.front()};
  const auto isSummed = [&](int axis) { return std::ranges::count(sum.attributes, Size(axis)) > 0; };
  Axes axes;
  for (ReshapeGroup& group : reshapeGroups(source.shape(), view.type.shape)) {
    std::erase_if(group.to, [&](int axis) { return view.type.shape[axis] == 1; });
    if (std::ranges::none_of(group.to, isSummed)) continue;
    if (!std::ranges::all_of(group.to, isSummed)) return std::nullopt;
    std::ranges::copy_if(group.from, std::back_inserter(axes), [&](int axis) { return source.shape()[axis] != 1; });
  }
  // Merged axes are split again. The reverse would only move the sum away from the shape of what reads it.
  if (axes.size() <= sum.attributes.size() || product(source.shape()) == 0) return std::nullopt;
  return reshape(reduce(Op::ReduceSum, source, axes), sum.type.shape);
}

}  // namespace

Graph sinkViews(const Graph& graph) {
  return rewriteInformed(graph, [](Graph& out, Node node, NodeId) {
    out.setCheckpoint(node.checkpoint);
    std::optional<Value> moved;
    if (node.op == Op::Cast) {
      const Value x{&out, node.operands.front()};
      const bool changesWidth = widened(x.dtype()) == DType::F32 && widened(node.type.dtype) == DType::F32;
      if (changesWidth) moved = storedAs(x, node.type.dtype);
    } else if (node.op == Op::ReduceSum) {
      moved = sumBeforeReshape(out, node);
    }
    out.setCheckpoint(0);
    return moved ? moved->id : out.add(std::move(node));
  });
}

}  // namespace sol::ir
