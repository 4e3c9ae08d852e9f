// Leaves, views, and the operators that assemble a tensor from others.
#include "ir/library/arrays.h"

#include "ir/ops/rows.h"

namespace sol::ir {
namespace {

template <int attributes>
Type inferDeclared(const Signature& s) {
  s.requireAttributes(attributes);
  return s.node.type;
}

Type inferIota(const Signature& s) {
  s.requireAttributes(1);
  s.axes(s.node.type.rank());
  return {DType::I64, s.node.type.shape};
}

Type inferExtent(const Signature& s) {
  s.requireAttributes(1);
  return {DType::I64, {}};
}

Type inferReshape(const Signature& s) {
  s.require(product(s.shape(0)) == product(s.node.type.shape), "the result has another number of elements");
  return {s.dtype(), s.node.type.shape};
}

Type inferPermute(const Signature& s) {
  s.require(isPermutation(axesOf(s.node), s.rank()), "not a permutation");
  return {s.dtype(), pick(s.shape(0), axesOf(s.node))};
}

Type inferSlice(const Signature& s) {
  s.requireAttributes(2 * s.rank());
  const SliceView slice{s.node};
  for (int i = 0; i < s.rank(); ++i) {
    s.require(slice.step(i) != 0, "a step must not be 0");
    const Size last = slice.start(i) + (s.declared()[i] - 1) * slice.step(i);
    const bool before = provablyLess(slice.step(i) > 0 ? slice.start(i) : last, 0);
    const bool beyond = provablyNonNegative((slice.step(i) > 0 ? last : slice.start(i)) - s.shape(0)[i]);
    s.require(s.declared()[i] == 0 || (!before && !beyond), "it reaches outside the operand");
  }
  return {s.dtype(), s.declared()};
}

Type inferBroadcast(const Signature& s) {
  for (int i = 0; i < s.rank(); ++i)
    s.require(s.shape(0)[i] == 1 || s.shape(0)[i] == s.declared()[i], "only a size of 1 stretches");
  return {s.dtype(), s.declared()};
}

Type inferPad(const Signature& s) {
  const DType dtype = s.dtype();
  s.requireAttributes(s.rank());
  s.require(s.type(1).rank() == 0, "the filling must be a scalar");
  return {dtype, s.declared()};
}

Type inferConcat(const Signature& s) {
  Type result{s.dtype(), s.shape(0)};
  s.requireAttributes(1);
  const int axis = s.axes(s.rank()).front();
  for (int i = 1; i < s.operands(); ++i) {
    s.require(s.type(i).rank() == s.rank(), "the ranks differ");
    for (int j = 0; j < s.rank(); ++j)
      s.require(j == axis || s.shape(i)[j] == result.shape[j], "the other sizes differ");
    result.shape[axis] = result.shape[axis] + s.shape(i)[axis];
  }
  return result;
}

Type inferGather(const Signature& s) {
  const DType dtype = s.dtype(s.operands() - 1);
  s.require(s.rank() > 0 && s.operands() == s.rank() + 1, "needs coordinates for each dimension");
  for (int i = 1; i <= s.rank(); ++i) s.require(s.shape(i) == s.shape(1), "the coordinates' shapes differ");
  return {dtype, s.shape(1)};
}

Type inferUpdate(const Signature& s) {
  const DType dtype = s.dtype();
  s.requireAttributes(s.rank());
  s.require(s.rank() > 0 && s.type(1).rank() == s.rank(), "the ranks differ");
  for (int i = 0; i < s.rank(); ++i) {
    const Size& start = UpdateView{s.node}.starts()[i];
    s.require(!provablyLess(start, 0) && !provablyLess(s.shape(0)[i], start + s.shape(1)[i]),
              "it reaches outside the operand");
  }
  return {dtype, s.shape(0)};
}

// Each element of the result is selected from the base or from the padded part.
Value selectUpdated(const Node& node, const std::vector<Value>& in) {
  Graph& graph = *in[0].graph;
  const Shape& starts = UpdateView{node}.starts();
  Value inside = constant(graph, {DType::Bool, {}}, {1});
  for (int axis = 0; axis < in[0].rank(); ++axis) {
    const Size& size = in[0].shape()[axis];
    if (in[1].shape()[axis] == size) continue;
    const Value offset = ramp(graph, size, axis, in[0].rank()) - extent(graph, starts[axis]);
    inside = inside & lessEqual(0, offset) & less(offset, extent(graph, in[1].shape()[axis]));
  }
  return select(inside, make(Op::Pad, {in[1], number(in[1], 0)}, starts, in[0].shape()), in[0]);
}

Value ofUpdate(const Pullback& p, size_t operand) {
  const Shape& starts = UpdateView{p.node}.starts();
  return operand == 0 ? update(p.gradient, zerosLike(p.in[1]), starts) : sliceAt(p.gradient, starts, p.in[1].shape());
}

Value ofSlice(const Pullback& p, size_t /*operand*/) {
  Value g = p.gradient;
  if (product(g.shape()) == 0) return zerosLike(p.in[0]);
  for (int axis = 0; axis < g.rank(); ++axis) {
    Size start = SliceView{p.node}.start(axis);
    const int64_t step = SliceView{p.node}.step(axis);
    if (step < 0) {
      start = start + (g.shape()[axis] - 1) * step;
      g = flip(g, axis);
    }
    g = padAxis(spaced(g, axis, std::abs(step)), axis, start, p.in[0].shape()[axis], number(g, 0));
  }
  return g;
}

Value ofBroadcast(const Pullback& p, size_t /*operand*/) {
  Axes stretched;
  for (int axis = 0; axis < p.result.rank(); ++axis) {
    if (p.in[0].shape()[axis] == 1) stretched.push_back(axis);
  }
  return sumOver(p.gradient, stretched);
}

Value ofPad(const Pullback& p, size_t operand) {
  const Value g = p.gradient;
  const Shape& shape = p.in[0].shape();
  if (operand == 1) {
    const Value filled =
        make(Op::Pad, {constant(*g.graph, {DType::Bool, shape}, {}), constant(*g.graph, {DType::Bool, {}}, {1})},
             p.node.attributes, g.shape());
    return reshape(sumOver(select(filled, g, 0), axesBetween(0, g.rank())), {});
  }
  const PadView pad{p.node};
  Value inner = g;
  for (int axis = 0; axis < g.rank(); ++axis) {
    const Size& before = pad.before(axis);
    const bool whole = provablyNonNegative(before) && provablyNonNegative(g.shape()[axis] - before - shape[axis]);
    inner =
        whole ? slice(inner, axis, before, shape[axis]) : padAxis(inner, axis, before * -1, shape[axis], number(g, 0));
  }
  return inner;
}

Value ofConcat(const Pullback& p, size_t operand) {
  const auto axis = axisOf(p.node);
  Size start = 0;
  for (size_t i = 0; i < operand; ++i) start = start + p.in[i].shape()[axis];
  return slice(p.gradient, axis, start, p.in[operand].shape()[axis]);
}

// The axis along which a gather picks one element of each row, as cross-entropy does, if it does that.
std::optional<int> pickingAxis(const Pullback& p) {
  const Shape& shape = p.in[0].shape();
  if (p.result.rank() != p.in[0].rank()) return std::nullopt;
  Axes moved;
  for (int axis = 0; axis < p.result.rank(); ++axis) {
    const Node& coordinate = p.in[axis + 1].node();
    const bool stays = coordinate.op == Op::Iota && axisOf(coordinate) == axis;
    if (!stays || p.result.shape()[axis] != shape[axis]) moved.push_back(axis);
  }
  return moved.size() == 1 && p.result.shape()[moved[0]] == 1 ? std::optional(moved[0]) : std::nullopt;
}

Value ofGather(const Pullback& p, size_t /*operand*/) {
  const Value x = p.in[0];
  if (const std::optional<int> axis = pickingAxis(p)) {  // Unlike a scatter, this joins the kernel that uses it.
    const Value picked = cast(larger(smaller(p.in[*axis + 1], extent(*x.graph, x.shape()[*axis] - 1)), 0), DType::I32);
    return select(equal(cast(iota(*x.graph, x.shape(), *axis), DType::I32), picked), p.gradient, 0);
  }
  return scatter(Op::ScatterSum, zerosLike(x), p.gradient, {p.in.begin() + 1, p.in.end()});
}

Value ofReshape(const Pullback& p, size_t /*operand*/) { return reshape(p.gradient, p.in[0].shape()); }
Value ofPermute(const Pullback& p, size_t /*operand*/) { return permute(p.gradient, inverse(axesOf(p.node))); }

constexpr OpInfo leaf(Op op, std::string_view name, decltype(OpInfo::infer) infer) {
  OpInfo row{op, name, Family::Leaf, 0, Any, Exempt, infer};
  row.layout = LayoutRule::RowMajor;
  return row;
}

constexpr OpInfo updateRow() {
  OpInfo row = moving(Op::Update, "update", Family::Assembly, 2, inferUpdate, ofUpdate);
  row.decompose = selectUpdated;
  return row;
}

constexpr std::array kRows{
    leaf(Op::Input, "input", inferDeclared<1>),
    leaf(Op::Constant, "constant", inferDeclared<0>),
    leaf(Op::Iota, "iota", inferIota),
    leaf(Op::Extent, "extent", inferExtent),
    moving(Op::Reshape, "reshape", Family::View, 1, inferReshape, ofReshape),
    moving(Op::Permute, "permute", Family::View, 1, inferPermute, ofPermute),
    moving(Op::Slice, "slice", Family::View, 1, inferSlice, ofSlice),
    moving(Op::Broadcast, "broadcast", Family::View, 1, inferBroadcast, ofBroadcast, LayoutRule::RowMajor),
    moving(Op::Pad, "pad", Family::Assembly, 2, inferPad, ofPad),
    moving(Op::Concat, "concat", Family::Assembly, -1, inferConcat, ofConcat),
    moving(Op::Gather, "gather", Family::Assembly, -1, inferGather, ofGather, LayoutRule::RowMajor),
    updateRow(),
};

}  // namespace

std::span<const OpInfo> arrayRows() { return kRows; }

}  // namespace sol::ir
