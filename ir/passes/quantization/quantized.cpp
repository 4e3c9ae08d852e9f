#include "ir/passes/quantization/quantized.h"
#include "ir/library/integers.h"

#include <algorithm>

namespace sol::ir {
namespace {

Quantized ofCodes(Value codes, Value scale, Value zero, int bits) {
  Shape shape = scale.shape();
  for (int axis = 0; axis < codes.rank(); ++axis) shape[axis] = shape[axis] == 1 ? zero.shape()[axis] : shape[axis];
  return {codes, broadcast(scale, shape), broadcast(zero, shape), Shape(codes.rank(), 1), bits};
}

// Axes may merge if the outer ones have a scale for each element and the inner ones share theirs, which makes groups.
bool followReshape(Quantized& x, const Shape& to) {
  const Shape& from = x.codes.shape();
  Shape shape(to.size(), 1);
  Shape groups = shape;
  for (ReshapeGroup run : reshapeGroups(from, to)) {
    std::erase_if(run.from, [&](int axis) { return from[axis] == 1; });
    std::erase_if(run.to, [&](int axis) { return to[axis] == 1; });
    const Shape counts = pick(x.scale.shape(), run.from);
    if (product(counts) == 1) continue;
    if (counts == pick(from, run.from)) {
      for (const int axis : run.to) shape[axis] = to[axis];
      continue;
    }
    if (run.to.size() != 1) return false;
    const bool mergesGroups = run.from.size() == 2 && counts == Shape{from[run.from[0]], 1};
    if (run.from.size() != 1 && !mergesGroups) return false;
    shape[run.to[0]] = counts[0];
    groups[run.to[0]] = mergesGroups ? from[run.from[1]] : x.groups[run.from[0]];
  }
  x.scale = reshape(x.scale, shape);
  x.zero = reshape(x.zero, shape);
  x.groups = groups;
  return true;
}

bool followSlice(Quantized& x, const Node& node) {
  for (int axis = 0; axis < node.type.rank(); ++axis) {
    const SliceView view{node};
    const Size& group = x.groups[axis];
    if (x.scale.shape()[axis] == 1) continue;
    if (group != 1 && (view.step(axis) != 1 || view.start(axis) % group != 0)) return false;
    for (Value* each : {&x.scale, &x.zero})
      *each = slice(*each, axis, view.start(axis) / group, ceilDiv(node.type.shape[axis], group), view.step(axis));
  }
  return true;
}

}  // namespace

Value unbroadcast(Value x) {
  const Node& node = x.node();
  if (node.op == Op::Constant) return constant(*x.graph, {x.dtype(), Shape(x.rank(), 1)}, node.value);
  return node.op == Op::Broadcast ? Value{x.graph, node.operands[0]} : x;
}

Value choicesOf(Value picked) {
  const Value numbers = unbroadcast({picked.graph, picked.node().operands[1]});
  return broadcast(reshape(numbers, {numbers.shape()[0]}), {picked.shape()[0]});
}

std::optional<Quantized> Quantized::of(Value x) {
  Node node = x.node();
  const auto operand = [&](size_t i) { return Value{x.graph, node.operands[i]}; };
  if (node.op == Op::Dequantize)
    return ofCodes(operand(0), unbroadcast(operand(1)), unbroadcast(operand(2)), node.attributes.empty() ? 0 : 4);
  if (node.op == Op::Cast && isFloat(x.dtype())) {
    const Shape units(x.rank(), 1);
    const DType from = operand(0).dtype();
    if (from == DType::I8 || from == DType::U8)
      return ofCodes(operand(0), constant(*x.graph, {DType::F32, units}, {0, 1}), constant(*x.graph, {from, units}, {}),
                     0);
    // Bytes are the same numbers in any float.
    const bool convertsAgain = isHalf(from) && x.dtype() == DType::F32 && operand(0).node().op == Op::Cast;
    const auto inner = convertsAgain ? of({x.graph, operand(0).node().operands[0]}) : std::nullopt;
    const bool onlyConverts =
        inner && inner->hasBytes() && constantIn(inner->scale) == Scalar{0, 1} && isZeroConstant(inner->zero);
    return onlyConverts ? inner : std::nullopt;
  }
  std::optional<Quantized> found = node.family() == Family::View ? of(operand(0)) : std::nullopt;
  if (!found || (node.op == Op::Reshape && !followReshape(*found, node.type.shape)) ||
      (node.op == Op::Slice && !followSlice(*found, node)))
    return std::nullopt;
  if (node.op == Op::Permute) {
    found->scale = permute(found->scale, axesOf(node));
    found->zero = permute(found->zero, axesOf(node));
    found->groups = pick(found->groups, axesOf(node));
  }
  node.operands[0] = found->codes.id;
  node.type.dtype = found->codes.dtype();
  found->codes = {x.graph, x.graph->add(std::move(node))};
  return found;
}

bool Quantized::variesOnlyAlong(const Axes& axes) const {
  return std::ranges::all_of(axesBetween(0, codes.rank()),
                             [&](int axis) { return scale.shape()[axis] == 1 || std::ranges::count(axes, axis) > 0; });
}

}  // namespace sol::ir
