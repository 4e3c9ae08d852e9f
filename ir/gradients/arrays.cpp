// The gradients of views, assembly, reductions and scatters.
#include "ir/library/arrays.h"

#include "ir/gradients/rules.h"
#include "ir/library/functions.h"
#include "sdk/error.h"

namespace sol::ir {
namespace {

Value ofSlice(const Pullback& p) {
  Value g = p.cotangent;
  if (product(g.shape()) == 0) return zerosLike(p.in[0]);
  for (int axis = 0; axis < g.rank(); ++axis) {
    Size start = p.node.attributes[axis];
    const int64_t step = p.node.attributes[g.rank() + axis].constant();
    if (step < 0) {
      start = start + (g.shape()[axis] - 1) * step;
      g = flip(g, axis);
    }
    g = padAxis(spaced(g, axis, std::abs(step)), axis, start, p.in[0].shape()[axis], number(g, 0));
  }
  return g;
}

Value ofBroadcast(const Pullback& p) {
  Axes stretched;
  for (int axis = 0; axis < p.result.rank(); ++axis) {
    if (p.in[0].shape()[axis] == 1) stretched.push_back(axis);
  }
  return sumOver(p.cotangent, stretched);
}

Value ofPad(const Pullback& p, size_t operand) {
  const Value g = p.cotangent;
  const Shape& shape = p.in[0].shape();
  if (operand == 1) {
    const Value filled =
        make(Op::Pad, {constant(*g.graph, {DType::Bool, shape}, {}), constant(*g.graph, {DType::Bool, {}}, {1})},
             p.node.attributes, g.shape());
    return reshape(sumOver(select(filled, g, 0), axesBetween(0, g.rank())), {});
  }
  Value inner = g;
  for (int axis = 0; axis < g.rank(); ++axis) {
    const Size& before = p.node.attributes[axis];
    const bool whole = provablyNonNegative(before) && provablyNonNegative(g.shape()[axis] - before - shape[axis]);
    inner =
        whole ? slice(inner, axis, before, shape[axis]) : padAxis(inner, axis, before * -1, shape[axis], number(g, 0));
  }
  return inner;
}

Value ofConcat(const Pullback& p, size_t operand) {
  const auto axis = static_cast<int>(p.node.attributes[0].constant());
  Size start = 0;
  for (size_t i = 0; i < operand; ++i) start = start + p.in[i].shape()[axis];
  return slice(p.cotangent, axis, start, p.in[operand].shape()[axis]);
}

// The axis along which a gather picks one element of each row, as cross-entropy does, if it does that.
std::optional<int> pickingAxis(const Pullback& p) {
  const Shape& shape = p.in[0].shape();
  if (p.result.rank() != p.in[0].rank()) return std::nullopt;
  Axes moved;
  for (int axis = 0; axis < p.result.rank(); ++axis) {
    const Node& coordinate = p.in[axis + 1].node();
    const bool stays = coordinate.op == Op::Iota && coordinate.attributes[0] == axis;
    if (!stays || p.result.shape()[axis] != shape[axis]) moved.push_back(axis);
  }
  return moved.size() == 1 && p.result.shape()[moved[0]] == 1 ? std::optional(moved[0]) : std::nullopt;
}

Value ofGather(const Pullback& p) {
  const Value x = p.in[0];
  if (const std::optional<int> axis = pickingAxis(p)) {  // Unlike a scatter, this joins the kernel that uses it.
    const Value picked = cast(larger(smaller(p.in[*axis + 1], extent(*x.graph, x.shape()[*axis] - 1)), 0), DType::I32);
    return select(equal(cast(iota(*x.graph, x.shape(), *axis), DType::I32), picked), p.cotangent, 0);
  }
  return scatter(Op::ScatterSum, zerosLike(x), p.cotangent, {p.in.begin() + 1, p.in.end()});
}

// Ties share alike.
Value ofExtreme(const Pullback& p) {
  const Value wins = cast(equal(p.in[0], p.result) | isNan(p.in[0]), p.result.dtype());
  return p.cotangent / sumOver(wins, axesOf(p.node.attributes)) * wins;
}

// The product of all other elements, with no division by zero.
Value ofProduct(const Pullback& p) {
  const Value x = p.in[0];
  const Axes axes = axesOf(p.node.attributes);
  const Value zeros = cast(equal(x, 0), x.dtype());
  const Value factors = select(equal(x, 0), 1, x);
  return p.cotangent *
         select(equal(sumOver(zeros, axes), zeros), reduce(Op::ReduceProduct, factors, axes) / factors, 0);
}

// As in the frameworks, each of several updates that set one element counts as the last.
Value ofScatter(const Pullback& p, size_t operand) {
  const std::vector<Value> at(p.in.begin() + 2, p.in.end());
  const Value g = p.cotangent;
  if (p.node.op == Op::ScatterSum || p.node.op == Op::ScatterSet) {
    if (operand == 1) return gather(g, at);
    return p.node.op == Op::ScatterSum ? g : scatter(Op::ScatterSet, g, zerosLike(p.in[1]), at);
  }
  const Value stays = cast(equal(p.in[0], p.result), g.dtype());
  const Value wins = cast(equal(p.in[1], gather(p.result, at)), g.dtype());
  const Value share = g / scatter(Op::ScatterSum, stays, wins, at);
  return operand == 0 ? share * stays : gather(share, at) * wins;
}

}  // namespace

Value arrayGradient(const Pullback& p, size_t operand) {
  const Value g = p.cotangent;
  if (p.node.family() == Family::Scatter) return ofScatter(p, operand);
  switch (p.node.op) {
    case Op::Reshape: return reshape(g, p.in[0].shape());
    case Op::Permute: return permute(g, inverse(axesOf(p.node.attributes)));
    case Op::Slice: return ofSlice(p);
    case Op::Broadcast: return ofBroadcast(p);
    case Op::Pad: return ofPad(p, operand);
    case Op::Concat: return ofConcat(p, operand);
    case Op::Gather: return ofGather(p);
    case Op::ReduceSum: return broadcast(g, p.in[0].shape());
    case Op::ReduceMax:
    case Op::ReduceMin: return ofExtreme(p);
    case Op::ReduceProduct: return ofProduct(p);
    case Op::ScanSum: {
      const auto axis = static_cast<int>(p.node.attributes[0].constant());
      return flip(make(Op::ScanSum, {flip(g, axis)}, {axis}), axis);
    }
    default: fail(SOL_INTERNAL, "{}: it has no rule among those for arrays", infoOf(p.node.op).name);
  }
}

}  // namespace sol::ir
