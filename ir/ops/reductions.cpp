// Reductions, scans and scatters, which repeat one elementwise operator, and softmax, normalization and the
// Hadamard transform.
#include <bit>
#include <cmath>

#include "ir/library/arrays.h"
#include "ir/library/functions.h"
#include "ir/library/layers.h"
#include "ir/ops/rows.h"

namespace sol::ir {
namespace {

constexpr int64_t kLongestHadamard = 256;

Type inferReduction(const Signature& s) {
  Type result = s.type(0);
  for (const int axis : s.axes(s.rank())) result.shape[axis] = 1;
  return result;
}

Type inferSoftmax(const Signature& s) {
  s.axes(s.rank());
  return {s.dtype(), s.shape(0)};
}

Type inferNormalize(const Signature& s) {
  s.require(s.type(1).rank() == 0, "epsilon must be a scalar");
  return inferSoftmax(s);
}

Type inferScan(const Signature& s) {
  s.requireAttributes(1);
  return inferSoftmax(s);
}

Type inferHadamard(const Signature& s) {
  Type result = inferScan(s);
  const Size& length = result.shape[axisOf(s.node)];
  s.require(length.isConstant() && std::has_single_bit(static_cast<uint64_t>(length.constant())) &&
                length.constant() <= kLongestHadamard,
            "the length must be a small power of 2");
  return result;
}

Type inferArgsort(const Signature& s) {
  Shape shape = inferScan(s).shape;
  const int axis = axisOf(s.node);
  s.require(!provablyLess(shape[axis], s.declared()[axis]), "it asks for more elements than there are");
  shape[axis] = s.declared()[axis];
  return {DType::I64, shape};
}

Type inferArgNth(const Signature& s) {
  s.requireAttributes(1);
  s.axes(s.rank());
  Shape shape = s.shape(0);
  s.require(s.type(1).dtype == DType::I64 && s.type(1).rank() == s.rank(), "the ranks must be i64");
  shape[axisOf(s.node)] = s.shape(1)[axisOf(s.node)];
  s.require(shape == s.shape(1), "the other sizes differ");
  return s.type(1);
}

Value pickFromArgsort(const Node& node, const std::vector<Value>& in) {
  return gather(make(Op::Argsort, {in[0]}, node.attributes, in[0].shape()), coordinatesAlong(in[1], axisOf(node)));
}

Type inferScatter(const Signature& s) {
  const DType dtype = s.dtype(s.operands() - 2);
  s.require(s.rank() > 0 && s.operands() == s.rank() + 2, "needs coordinates for each dimension");
  for (int i = 2; i < s.operands(); ++i)
    s.require(s.shape(i) == s.shape(1), "the coordinates and the updates differ in shape");
  return {dtype, s.shape(0)};
}

Value ofSum(const Pullback& p, size_t /*operand*/) { return broadcast(p.gradient, p.in[0].shape()); }

Value ofScanSum(const Pullback& p, size_t /*operand*/) {
  const int axis = axisOf(p.node);
  return flip(make(Op::ScanSum, {flip(p.gradient, axis)}, {axis}), axis);
}

// Equal extremes share the gradient equally.
Value ofExtreme(const Pullback& p, size_t /*operand*/) {
  const Value wins = cast(equal(p.in[0], p.result) | isNan(p.in[0]), p.result.dtype());
  return p.gradient / sumOver(wins, axesOf(p.node)) * wins;
}

// The product of all other elements, with no division by zero.
Value ofProduct(const Pullback& p, size_t /*operand*/) {
  const Value x = p.in[0];
  const Axes axes = axesOf(p.node);
  const Value zeros = cast(equal(x, 0), x.dtype());
  const Value factors = select(equal(x, 0), 1, x);
  return p.gradient * select(equal(sumOver(zeros, axes), zeros), reduce(Op::ReduceProduct, factors, axes) / factors, 0);
}

// As in the frameworks, if several updates set one element, each of them gets that element's gradient.
Value ofScatter(const Pullback& p, size_t operand) {
  const std::vector<Value> at(p.in.begin() + 2, p.in.end());
  const Value g = p.gradient;
  if (p.node.op == Op::ScatterSum || p.node.op == Op::ScatterSet) {
    if (operand == 1) return gather(g, at);
    return p.node.op == Op::ScatterSum ? g : scatter(Op::ScatterSet, g, zerosLike(p.in[1]), at);
  }
  const Value stays = cast(equal(p.in[0], p.result), g.dtype());
  const Value wins = cast(equal(p.in[1], gather(p.result, at)), g.dtype());
  const Value share = g / scatter(Op::ScatterSum, stays, wins, at);
  return operand == 0 ? share * stays : gather(share, at) * wins;
}

Value ofSoftmax(const Pullback& p, size_t /*operand*/) {
  return (p.gradient - sumOver(p.gradient * p.result, axesOf(p.node))) * p.result;
}

// A factor that is the same all along `axes`, as batch norm's weight is, comes out of the sums. They are then the
// gradients of the weight and the bias, which are needed anyway.
std::pair<Value, Value> withoutCommonFactor(Value g, const Axes& axes) {
  if (g.node().op == Op::Mul) {
    const Node& factor = (*g.graph)[g.node().operands[1]];
    const Value source{g.graph, factor.op == Op::Broadcast ? factor.operands[0] : g.id};
    if (factor.op == Op::Broadcast && product(pick(source.shape(), axes)) == 1)
      return {{g.graph, g.node().operands[0]}, source};
  }
  return {g, number(g, 1)};
}

Value ofNormalize(const Pullback& p, size_t operand) {
  const Axes axes = axesOf(p.node);
  const auto [g, factor] = withoutCommonFactor(p.gradient, axes);
  const Value inverse = momentsOf(p.in[0], axes).inverseDeviation(p.in[1]);
  const Value alongResult = sumOver(g * p.result, axes);
  if (operand == 1) {
    return reshape(sumOver(alongResult * factor * inverse * inverse * -0.5, axesBetween(0, g.rank())), {});
  }
  const Value count = cast(broadcast(extent(*g.graph, product(pick(g.shape(), axes))), inverse.shape()), g.dtype());
  return (g - sumOver(g, axes) / count - p.result * (alongResult / count)) * (inverse * factor);
}

Value softmax(const Node& node, const std::vector<Value>& in) { return softmaxOf(in[0], axesOf(node)); }
Value normalize(const Node& node, const std::vector<Value>& in) { return normalized(in[0], in[1], axesOf(node)); }

// An element of the matrix is negative if its two coordinates have an odd number of bits in common.
Value hadamard(const Node& node, const std::vector<Value>& in) {
  const int axis = axisOf(node);
  const int last = node.type.rank() - 1;
  const Size& length = node.type.shape[axis];
  Value bits = cast(iota(*in[0].graph, {length, length}, 0), DType::I32) &
               cast(iota(*in[0].graph, {length, length}, 1), DType::I32);
  for (int shift = 1; shift < length.constant(); shift *= 2)
    bits = binary(Op::Xor, bits, binary(Op::ShiftRight, bits, shift));
  const Value size = number(in[0], 1 / std::sqrt(static_cast<double>(length.constant())));
  const Value matrix = select(equal(binary(Op::And, bits, 1), 0), size, -size);
  const Value rows = withAxis(transpose(in[0], axis, last), 0);
  return transpose(take(make(Op::Matmul, {rows, matrix}), 0, 0), axis, last);
}

Value ofHadamard(const Pullback& p, size_t /*operand*/) { return make(Op::Hadamard, {p.gradient}, p.node.attributes); }

Value squares(const Node& node, const std::vector<Value>& in) {
  const Value centred = in[0] - momentsOf(in[0], axesOf(node)).mean;
  return reduce(Op::ReduceSum, centred * centred, axesOf(node));
}

// Max and Min take booleans too. Only ScatterSet, which combines nothing, takes 16-bit floats.
constexpr OpInfo repeating(Op combiner, Op op, std::string_view name, Family family, PrecisionClass precision,
                           decltype(OpInfo::gradient) gradient = nullptr) {
  const bool computes = (combiner == Op::Add || combiner == Op::Mul) && op != Op::ScatterSet;
  OpInfo row{op, name, family, 1, computes ? Number : Any, precision, inferReduction, gradient};
  if (family == Family::Serial) row.infer = inferScan;
  if (family == Family::Scatter) {
    row.operands = -1;
    row.infer = inferScatter;
  }
  row.combiner = combiner;
  row.takesHalves = op == Op::ScatterSet;
  return row;
}

using enum Family;

constexpr auto kRows = std::to_array<OpInfo>({
    repeating(Op::Add, Op::ReduceSum, "reduce_sum", Reduction, Never, ofSum),
    repeating(Op::Max, Op::ReduceMax, "reduce_max", Reduction, Follow, ofExtreme),
    repeating(Op::Min, Op::ReduceMin, "reduce_min", Reduction, Follow, ofExtreme),
    repeating(Op::Mul, Op::ReduceProduct, "reduce_product", Reduction, Never, ofProduct),
    repeating(Op::Add, Op::ScanSum, "scan_sum", Serial, Never, ofScanSum),
    repeating(Op::Max, Op::ScanMax, "scan_max", Serial, Never),
    repeating(Op::Min, Op::ScanMin, "scan_min", Serial, Never),
    repeating(Op::Mul, Op::ScanProduct, "scan_product", Serial, Never),
    repeating(Op::Add, Op::ScatterSet, "scatter_set", Scatter, Never, ofScatter),
    repeating(Op::Add, Op::ScatterSum, "scatter_sum", Scatter, Never, ofScatter),
    repeating(Op::Max, Op::ScatterMax, "scatter_max", Scatter, Never, ofScatter),
    repeating(Op::Min, Op::ScatterMin, "scatter_min", Scatter, Never, ofScatter),
    repeating(Op::Mul, Op::ScatterProduct, "scatter_product", Scatter, Never),
    {Op::Argsort, "argsort", Serial, 1, Integer, Exempt, inferArgsort},
    {Op::ArgNth, "argnth", Serial, 2, Integer, Exempt, inferArgNth, nullptr, pickFromArgsort},
    {Op::Softmax, "softmax", Reduction, 1, Float, Never, inferSoftmax, ofSoftmax, softmax},
    {Op::Normalize, "normalize", Reduction, 2, Float, Never, inferNormalize, ofNormalize, normalize},
    {Op::Hadamard, "hadamard", Reduction, 1, Float, Exempt, inferHadamard, ofHadamard, hadamard},
    {Op::ReduceSquares, "reduce_squares", Reduction, 1, Float, Exempt, inferReduction, nullptr, squares},
});

}  // namespace

std::span<const OpInfo> reductionRows() { return kRows; }

}  // namespace sol::ir
