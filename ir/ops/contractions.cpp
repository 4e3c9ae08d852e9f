// Matmul, convolution and pooling.
#include <algorithm>
#include <utility>

#include "ir/library/arrays.h"
#include "ir/library/integers.h"
#include "ir/library/layers.h"
#include "ir/ops/rows.h"

namespace sol::ir {
namespace {

// The dtype of the result.
DType sumsOf(const Signature& s) {
  if (s.node.op != Op::IntegerMatmul && s.node.op != Op::IntegerConv) return s.dtype();
  s.require(s.type(0).dtype == DType::U8 && s.type(1).dtype == DType::I8, "needs u8 and i8");
  return DType::I32;
}

Type inferMatmul(const Signature& s) {
  Type result{sumsOf(s), s.shape(0)};
  const Type& b = s.type(1);
  s.require(s.rank() >= 2 && (b.rank() == 2 || sameLeadingSizes(s.type(0), b)), "the leading sizes differ");
  s.require(s.shape(0).back() == b.shape[b.rank() - 2], "the inner sizes differ");
  result.shape.back() = b.shape.back();
  return result;
}

// The declared shape, with the first operand's batch and channels. Strides, dilations and padding have an attribute
// for each spatial dimension, and `more` attributes follow them.
Type windowed(const Signature& s, int more) {
  const DType dtype = sumsOf(s);
  s.require(s.rank() > 2, "needs batch, channel and at least one more dimension");
  s.require(s.type(std::min(s.operands() - 1, 1)).rank() == s.rank(), "the weights have another rank");
  s.requireAttributes(3 * (s.rank() - 2) + more);
  Type result{dtype, s.declared()};
  result.shape[0] = s.shape(0)[0];
  result.shape[1] = s.shape(0)[1];
  const Window window = windowOf(s.graph, s.node);
  for (const Shape& part : {window.extents, window.strides, window.dilations}) {
    for (const Size& size : part) s.require(size.constant() > 0, "window, strides and dilations must be positive");
  }
  return result;
}

Type inferPool(const Signature& s) { return windowed(s, s.rank() - 2); }
Type inferPoolPlace(const Signature& s) { return {DType::I32, inferPool(s).shape}; }

Type inferConv(const Signature& s) {
  Type result = windowed(s, 1);
  const Shape& weights = s.shape(1);
  const int64_t groups = ConvView{s.node}.groups().constant();
  s.require(groups > 0 && weights[0] % groups == 0, "the groups do not divide the filters");
  s.require(weights[1] * groups == result.shape[1], "the weights expect another number of channels");
  result.shape[1] = weights[0];
  return result;
}

Type inferIntegerConv(const Signature& s) {
  const Type& fill = s.type(2);
  const bool isPerSample = fill.rank() == s.rank() && fill.shape[0] == s.shape(0)[0];
  s.require(
      fill.dtype == DType::U8 && fill.rank() == s.rank() && product(fill.shape) == (isPerSample ? fill.shape[0] : 1),
      "needs one u8 to fill with, or one for each sample");
  return inferConv(s);
}

Type inferConvGradient(const Signature& s) {
  Type result = windowed(s, 2);
  const ConvView conv{s.node};
  const int64_t groups = conv.groups().constant();
  const Shape& x = s.shape(0);
  s.require(s.shape(1)[0] == x[0] && (conv.parts() == 1 || conv.parts() == x[0]), "the batch sizes differ");
  s.require(groups > 0 && x[1] % groups == 0 && s.shape(1)[1] % groups == 0, "the groups do not divide the channels");
  result.shape[0] = conv.parts() * s.shape(1)[1];
  result.shape[1] = x[1] / groups;
  return result;
}

Shape spatialSizes(Value x) { return {x.shape().begin() + 2, x.shape().end()}; }

Value ofMatmul(const Pullback& p, size_t operand) {
  if (operand == 0) return make(Op::Matmul, {p.gradient, swapLastAxes(p.in[1])});
  const auto matrix = [&](Value x) {
    return p.in[1].rank() > 2 ? x : reshape(x, {product(std::span(x.shape()).first(x.rank() - 1)), x.shape().back()});
  };
  const Value x = matrix(p.in[0]);
  const Value g = matrix(p.gradient);
  // The gradient of weights that were transposed then needs no copy to be transposed back.
  const bool transposed = p.in[1].rank() == 2 && p.in[1].node().op == Op::Permute;
  return transposed ? swapLastAxes(make(Op::Matmul, {swapLastAxes(g), x})) : make(Op::Matmul, {swapLastAxes(x), g});
}

Value ofConv(const Pullback& p, size_t operand) {
  const Window window = windowOf(*p.result.graph, p.node);
  const int64_t groups = ConvView{p.node}.groups().constant();
  if (operand == 0) return transposedConvolution(p.gradient, p.in[1], window, groups, spatialSizes(p.in[0]));
  // A small filter offers little parallelism, so each image then gets a partial sum of its own. The partial sums take
  // no more memory than the output gradient does.
  Shape shape = p.in[1].shape();
  // Groups are parallel already, and have little arithmetic for each weight, so they take far more pixels.
  constexpr int64_t kPixelsOfGroupedWeight = 16;
  const int64_t fewest = product(std::span(shape).subspan(1)).nominal() * (groups == 1 ? 1 : kPixelsOfGroupedWeight);
  const bool hasParts = fewest <= product(spatialSizes(p.gradient)).nominal() && (groups == 1 || !p.simt);
  const Size parts = hasParts ? p.result.shape()[0] : 1;
  const Value sums = make(Op::ConvGradient, {p.in[0], p.gradient}, attributesOf(window, {parts, groups}), shape);
  if (parts == 1) return sums;
  shape.insert(shape.begin(), parts);
  return withoutAxes(sumOver(reshape(sums, shape), {0}), {0});
}

Value ofPoolSum(const Pullback& p, size_t /*operand*/) {
  const Window window = windowOf(*p.result.graph, p.node);
  Shape shape = p.gradient.shape();
  if (!shape[1].isConstant() || shape[1] == 0) shape[0] = shape[0] * std::exchange(shape[1], 1);
  Shape filters{shape[1], 1};
  filters.insert(filters.end(), window.extents.begin(), window.extents.end());
  const Value ones = broadcast(number(p.gradient, 1), filters);
  return reshape(
      transposedConvolution(reshape(p.gradient, shape), ones, window, shape[1].constant(), spatialSizes(p.in[0])),
      p.in[0].shape());
}

// How many windows overlap at one element, along each dimension.
Shape overlapsOf(const Window& window) {
  Shape overlaps;
  for (size_t i = 0; i < window.extents.size(); ++i) overlaps.push_back(ceilDiv(window.extents[i], window.strides[i]));
  return overlaps;
}

// Each element of the input asks the windows that cover it whether it was their maximum, so no two threads write one
// element. The padded input is seen as [batch, channel, window, phase, window, phase...], with a phase for each step of
// the stride. A term serves the elements that lie `ahead` strides past their window's start.
Value gatheredFromWindows(const Pullback& p, const Window& window, Value place) {
  Graph& graph = *p.result.graph;
  const Shape& input = p.in[0].shape();
  const Shape overlaps = overlapsOf(window);
  Shape windows{input[0], input[1]};
  Shape whole = windows;
  Shape padded = windows;
  for (size_t i = 0; i < overlaps.size(); ++i) {
    const Size& count = place.shape()[i + 2];
    const Size reached = max(count + overlaps[i] - 1, ceilDiv(input[i + 2] + window.padding[i], window.strides[i]));
    windows.insert(windows.end(), {count, 1});
    whole.insert(whole.end(), {reached, window.strides[i]});
    padded.push_back(reached * window.strides[i]);
  }
  std::optional<Value> sum;
  for (int64_t term = 0; term < product(overlaps).constant(); ++term) {
    const Shape ahead = unflatten(term, overlaps);
    Shape shape = windows;
    Shape before(whole.size());
    Shape firstTap;
    for (size_t i = 0; i < ahead.size(); ++i) {
      firstTap.push_back(ahead[i] * window.strides[i]);
      shape[2 * i + 3] = min(window.strides[i], window.extents[i] - firstTap[i]);
      before[2 * i + 2] = ahead[i];
    }
    Value tap = extent(graph, flatten(firstTap, window.extents));
    for (size_t i = 0; i < ahead.size(); ++i) {
      const Size taps = product(std::span(window.extents).subspan(i + 1));
      tap = tap + iota(graph, shape, static_cast<int>(2 * i + 3)) * extent(graph, taps);
    }
    const Value own = select(equal(reshape(place, windows), cast(tap, DType::I32)), reshape(p.gradient, windows), 0);
    const Value spread = make(Op::Pad, {own, number(own, 0)}, before, whole);
    sum = sum ? *sum + spread : spread;
  }
  Shape starts{0, 0};
  starts.insert(starts.end(), window.padding.begin(), window.padding.end());
  return sliceAt(reshape(sum.value_or(p.gradient), padded), starts, input);
}

// Among equal maxima, the first gets the whole gradient.
Value ofPoolMax(const Pullback& p, size_t /*operand*/) {
  constexpr int64_t kMostOverlaps = 9;
  Graph& graph = *p.result.graph;
  const Window window = windowOf(graph, p.node);
  const Shape& shape = p.result.shape();
  const Value place = make(Op::PoolPlace, {p.in[0]}, p.node.attributes, shape);
  const bool isPlain = product(window.dilations) == 1 && std::ranges::all_of(window.padding, provablyNonNegative);
  if (isPlain && product(overlapsOf(window)).constant() <= kMostOverlaps) return gatheredFromWindows(p, window, place);
  const auto count = [&](const Size& size) { return cast(extent(graph, size), DType::I32); };
  std::vector at{iota(graph, shape, 0), iota(graph, shape, 1)};
  for (size_t i = 0; i < window.extents.size(); ++i) {
    const Value tap =
        binary(Op::Rem, place / count(product(std::span(window.extents).subspan(i + 1))), count(window.extents[i]));
    const Value start = iota(graph, shape, static_cast<int>(i) + 2) * extent(graph, window.strides[i]);
    at.push_back(start + cast(tap * count(window.dilations[i]) - count(window.padding[i]), DType::I64));
  }
  return scatter(Op::ScatterSum, zerosLike(p.in[0]), select(less(place, 0), 0, p.gradient), at);
}

Size matmulCost(const Graph& graph, const Node& node) { return graph[node.operands[0]].type.shape.back() * 2; }

Size convCost(const Graph& graph, const Node& node) {
  return product(std::span(graph[node.operands[1]].type.shape).subspan(1)) * 2;
}

Size convGradientCost(const Graph& graph, const Node& node) {
  const Shape& gradient = graph[node.operands[1]].type.shape;
  return product(std::span(gradient).subspan(2)) * (ConvView{node}.parts() == 1 ? gradient[0] : 1) * 2;
}

// A matmul's channels are its N. Channels-first, they come right after the batch dimensions that both operands have.
Axes matmulLayout(const Graph& graph, const Node& node, bool channelsLast) {
  const int last = node.type.rank() - 1;
  return withAxisAt(last + 1, last, channelsLast ? last : graph[node.operands[1]].type.rank() - 2);
}

Axes windowLayout(const Graph& /*graph*/, const Node& node, bool channelsLast) {
  return withAxisAt(node.type.rank(), 1, channelsLast ? node.type.rank() - 1 : 0);
}

// For a device without integer kernels. Sums of so many products are exact in float32, and any sum is in float64.
constexpr int64_t kExactTerms = 256;

Value wrapped(Value sums) { return cast(sums.dtype() == DType::F64 ? cast(sums, DType::I64) : sums, DType::I32); }

Value integerMatmulInFloats(const Node& /*node*/, const std::vector<Value>& in) {
  const Value a = converted(in[0]);
  const Value b = converted(in[1]);
  const Size depth = a.shape().back();
  if (!depth.isConstant() || depth.constant() > 64 * kExactTerms)
    return wrapped(make(Op::Matmul, {cast(a, DType::F64), cast(b, DType::F64)}));
  const auto run = [&](int64_t start) {
    const Size count = min(depth - start, kExactTerms);
    return wrapped(make(Op::Matmul, {slice(a, a.rank() - 1, start, count), slice(b, b.rank() - 2, start, count)}));
  };
  Value sums = run(0);
  for (int64_t start = kExactTerms; start < depth.constant(); start += kExactTerms) sums = sums + run(start);
  return sums;
}

Value integerConvInFloats(const Node& node, const std::vector<Value>& in) {
  const Axes filter = axesBetween(1, in[1].rank());
  const DType dtype = provablyLess(product(pick(in[1].shape(), filter)), kExactTerms + 1) ? DType::F32 : DType::F64;
  const Value x = cast(dequantize(in[0], std::nullopt, in[2]), dtype);
  const Value sums = wrapped(make(Op::Conv, {x, cast(converted(in[1]), dtype)}, node.attributes, node.type.shape));
  return sums + cast(in[2], DType::I32) * along(reduce(Op::ReduceSum, cast(in[1], DType::I32), filter), 1, x.rank());
}

constexpr OpInfo pool(Op combiner, Op op, std::string_view name, PrecisionClass precision,
                      decltype(OpInfo::infer) infer, decltype(OpInfo::gradient) gradient) {
  OpInfo row{op, name, Family::Contraction, 1, Number, precision, infer, gradient};
  row.layout = LayoutRule::Device;
  row.channelLayout = windowLayout;
  row.combiner = combiner;
  return row;
}

constexpr auto kRows = std::to_array<OpInfo>({
    {Op::Matmul, "matmul", Family::Contraction, 2, Float, Always, inferMatmul, ofMatmul, nullptr, matmulCost,
     LayoutRule::Device, matmulLayout},
    {Op::Conv, "conv", Family::Contraction, 2, Float, Always, inferConv, ofConv, nullptr, convCost, LayoutRule::Device,
     windowLayout},
    {Op::ConvGradient, "conv_gradient", Family::Contraction, 2, Float, Always, inferConvGradient, nullptr, nullptr,
     convGradientCost, LayoutRule::RowMajor},
    {Op::IntegerMatmul, "integer_matmul", Family::Contraction, 2, Integer, Exempt, inferMatmul, nullptr,
     integerMatmulInFloats, matmulCost, LayoutRule::Device, matmulLayout},
    {Op::IntegerConv, "integer_conv", Family::Contraction, 3, Integer, Exempt, inferIntegerConv, nullptr,
     integerConvInFloats, convCost, LayoutRule::Device, windowLayout},
    pool(Op::Add, Op::PoolSum, "pool_sum", Follow, inferPool, ofPoolSum),
    pool(Op::Max, Op::PoolMax, "pool_max", Follow, inferPool, ofPoolMax),
    pool(Op::Max, Op::PoolPlace, "pool_place", Exempt, inferPoolPlace, nullptr),
});

}  // namespace

std::span<const OpInfo> contractionRows() { return kRows; }

}  // namespace sol::ir
