#include "ir/library/integers.h"

#include <functional>
#include <utility>
#include "ir/library/arrays.h"
#include "ir/library/functions.h"

namespace sol::ir {
namespace {

constexpr int kSignBit = 128;
// So many products of centred bytes add up exactly in float32.
constexpr int64_t kMostExactTaps = 258;

DType otherByte(DType dtype) { return dtype == DType::U8 ? DType::I8 : DType::U8; }

// The bytes with the other sign, if that takes no arithmetic.
std::optional<Value> flippedForFree(Value x) {
  Graph& graph = *x.graph;
  Node node = x.node();
  const DType dtype = otherByte(node.type.dtype);
  if (node.op == Op::Constant)
    return constant(graph, {dtype, node.type.shape}, Scalar::ofInteger(dtype, node.value.integer ^ kSignBit));
  if (node.op == Op::Bitcast) {
    const Node& inner = graph[node.operands[0]];
    const bool flips = inner.op == Op::Xor && inner.type.dtype == dtype &&
                       graph[inner.operands[1]].op == Op::Constant &&
                       graph[inner.operands[1]].value == Scalar::ofInteger(dtype, kSignBit);
    return flips ? std::optional(Value{&graph, inner.operands[0]}) : std::nullopt;
  }
  const auto source = node.family() == Family::View ? flippedForFree({&graph, node.operands[0]}) : std::nullopt;
  if (!source) return std::nullopt;
  node.operands[0] = source->id;
  node.type.dtype = dtype;
  return Value{&graph, graph.add(std::move(node))};
}

Value flipped(Value x) {
  if (const std::optional<Value> known = flippedForFree(x)) return *known;
  const Value sign = constant(*x.graph, {x.dtype(), {}}, Scalar::ofInteger(x.dtype(), kSignBit));
  return bitcast(binary(Op::Xor, x, sign), otherByte(x.dtype()));
}

Value zeroOf(const Centred& x) { return x.zero.value_or(number(x.codes, 0)); }
Value wide(Value x) { return cast(x, DType::I32); }

Value withRank(Value x, int rank) {
  Shape shape = x.shape();
  shape.insert(shape.begin(), rank - x.rank(), 1);
  return reshape(x, shape);
}

Value inGroups(Value x, int64_t group) {
  Shape split = x.shape();
  split.back() = split.back() / group;
  split.emplace_back(group);
  return reshape(x, split);
}

// The sums of (a - za) * (b - zb), given those of a * b. The functions give those of b, and of a - za.
Value centredSums(Value sums, Value za, Value zb, const std::function<Value()>& ofB,
                  const std::function<Value()>& ofA) {
  if (!isZeroConstant(za)) sums = sums - wide(za) * ofB();
  return isZeroConstant(zb) ? sums : sums - wide(zb) * ofA();
}

}  // namespace

Value saturatedByte(Value sum) {
  return cast(bitcast(smaller(larger(sum, kRounder), kRounder + UINT8_MAX), DType::I32), DType::U8);
}

Value asUnsigned(Value bytes) { return bytes.dtype() == DType::U8 ? bytes : flipped(bytes); }
Value asSigned(Value bytes) { return bytes.dtype() == DType::I8 ? bytes : flipped(bytes); }

std::optional<Scalar> constantIn(Value x) {
  while (x.node().family() == Family::View) x.id = x.node().operands[0];
  return x.node().op == Op::Constant ? std::optional(x.node().value) : std::nullopt;
}

// Activations are stored as u8, which is what the integer contractions read. Their readers undo the conversion.
Value quantize(Value x, Value scale, Value zero) {
  const Value codes = elementwise(Op::Quantize, {x, scale, asUnsigned(zero)});
  return zero.dtype() == DType::U8 ? codes : asSigned(codes);
}

Value dequantize(Value codes, std::optional<Value> scale, std::optional<Value> zero, int bits) {
  Value origin = zeroOf({codes, zero});
  if (const auto stored = codes.dtype() == DType::I8 && zero && bits == 0 ? flippedForFree(codes) : std::nullopt) {
    codes = *stored;
    origin = asUnsigned(origin);
  }
  const Value step = scale.value_or(constant(*codes.graph, {DType::F32, {}}, {0, 1}));
  return make(Op::Dequantize, {codes, broadcast(step, codes.shape()), broadcast(origin, codes.shape())},
              bits == 0 ? Shape() : Shape{bits});
}

Value repeated(Value x, int axis, const Size& count) {
  Shape whole = x.shape();
  Shape split = whole;
  split.insert(split.begin() + axis + 1, count);
  whole[axis] = whole[axis] * count;
  return reshape(broadcast(withAxis(x, axis + 1), split), whole);
}

Value dequantizeGroups(Value codes, Value scale, std::optional<Value> zero, int axis, int64_t group, int bits) {
  const Size length = codes.shape()[axis];
  Shape padded = codes.shape();
  Shape split = padded;
  split[axis] = ceilDiv(length, group);
  split.insert(split.begin() + axis + 1, group);
  padded[axis] = split[axis] * group;
  if (padded[axis] != length) codes = padAxis(codes, axis, 0, padded[axis], number(codes, 0));
  if (zero && zero->rank() > 0) zero = withAxis(*zero, axis + 1);
  const Value values = dequantize(reshape(codes, split), withAxis(scale, axis + 1), zero, bits);
  return slice(reshape(values, padded), axis, 0, length);
}

Value rotatedInGroups(Value x, int64_t group) {
  return reshape(make(Op::Hadamard, {inGroups(x, group)}, {x.rank()}), x.shape());
}

Value roundedInGroups(Value x, int64_t group) {
  constexpr double kLeastScale = 1e-36;
  const Value groups = inGroups(x, group);
  const Value scale = reduce(Op::ReduceMax, abs(groups), {x.rank()}) / INT8_MAX;
  const Value zero = constant(*x.graph, {DType::I8, {}}, {});
  const Value codes = quantize(groups * (1 / larger(scale, kLeastScale)), number(x, 1), zero);
  return reshape(dequantize(codes, scale, zero), x.shape());
}

Value nibbleShifts(Graph& graph, int axis, int rank) {
  const Value place = wide(ramp(graph, kNibblesInWord, axis, rank));
  return binary(Op::And, place, 3) * 8 + binary(Op::And, place, 4);
}

Value packedNibbles(Value codes, int axis) {
  Shape split = codes.shape();
  split[axis] = split[axis] / kNibblesInWord;
  split.insert(split.begin() + axis + 1, kNibblesInWord);
  const Value placed =
      binary(Op::ShiftLeft, wide(reshape(codes, split)), nibbleShifts(*codes.graph, axis + 1, codes.rank() + 1));
  return withoutAxes(reduce(Op::ReduceSum, placed, {axis + 1}), {axis + 1});
}

// In two rounds, since one reduction of a whole tensor would be one thread's. A convolution's pixels have their
// channels innermost, and the first round keeps the height.
std::pair<Value, Value> rangeOf(Value x, const Axes& axes) {
  Axes first = axes;
  if (axes.size() > 1) first = x.rank() < 4 ? Axes{axes.back()} : Axes{1, x.rank() - 1};
  const auto extreme = [&](Op op) { return reduce(op, reduce(op, x, first), axes); };
  return {smaller(extreme(Op::ReduceMin), 0), larger(extreme(Op::ReduceMax), 0)};
}

Value integerMatmul(Centred a, Centred b) {
  const Value left = asUnsigned(a.codes);
  const Value right = asSigned(b.codes);
  const Value za = asUnsigned(zeroOf(a));
  const Value sums = make(Op::IntegerMatmul, {left, right});
  if (left.shape().back() == 0) return broadcast(number(sums, 0), sums.shape());
  const auto ofB = [&] { return reduce(Op::ReduceSum, wide(right), {right.rank() - 2}); };
  const auto ofA = [&] { return reduce(Op::ReduceSum, wide(left) - wide(za), {left.rank() - 1}); };
  return centredSums(sums, za, asSigned(zeroOf(b)), ofB, ofA);
}

Value integerConvolution(Centred x, Centred weights, const Shape& attributes, const Shape& shape) {
  const int rank = x.codes.rank();
  const Axes filter = axesBetween(1, rank);
  Shape ofFilters = weights.codes.shape();
  const Size terms = product(pick(ofFilters, filter));
  const Size& groups = attributes.back();
  if (terms == 0 || (ofFilters[1] == 1 && groups != 1 && provablyLess(terms, kMostExactTaps + 1))) {
    const Value image = dequantize(x.codes, std::nullopt, x.zero);
    return make(Op::Conv, {image, dequantize(weights.codes, std::nullopt, weights.zero)}, attributes, shape);
  }
  const Value image = asUnsigned(x.codes);
  const Value filters = asSigned(weights.codes);
  const Value za = withRank(asUnsigned(zeroOf(x)), rank);
  const Value zb = asSigned(zeroOf(weights));
  const auto ofB = [&] { return along(reduce(Op::ReduceSum, wide(filters), filter), 1, rank); };
  const auto ofA = [&] {
    const Size each = std::exchange(ofFilters[0], groups) / groups;
    const Value sums = make(Op::IntegerConv, {image, broadcast(number(filters, 1), ofFilters), za}, attributes, shape);
    const Value centred = sums - wide(za) * wide(extent(*sums.graph, terms));
    return groups == 1 ? centred : repeated(centred, 1, each);
  };
  const Value sums = make(Op::IntegerConv, {image, filters, za}, attributes, shape);
  return centredSums(sums, za, along(zb, 1, rank), ofB, ofA);
}

}  // namespace sol::ir
