#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

// A scale or a zero point: one for all, one for each place along the axis, or one for each block of places.
Value spread(Call& c, Value values, Value x) {
  c.ignore({"axis"});
  const int64_t block = c.integer("block_size", 0);
  if (product(values.shape()) == 1) return reshape(values, {});
  const int axis = c.axis("axis", x.rank(), 1);
  if (block <= 0) return c.sizes.expand(along(values, axis, x.rank()), x.shape());
  c.sizes.requireEqual(values.shape()[axis], ceilDiv(x.shape()[axis], block));
  return c.sizes.expand(lookUp(values, axis, ramp(c.graph, x.shape()[axis]) / static_cast<double>(block)), x.shape());
}

Value saturated(Value x, Value zero, const std::string& type, bool saturates = true) {
  const auto bounds = boundsOf(type);
  zero = cast(zero, x.dtype());
  if (!bounds) return encoded(select(equal(zero, 0), x, x + zero), type, saturates);
  return encoded(smaller(larger(rounded(x) + zero, bounds->first), bounds->second), type, true);
}

std::string typeOf(Value x) { return std::string(nameOf(x.dtype())); }

Value quantize(Call& c) {
  c.narrows = false;
  const std::string type = c.text("output_dtype", c.given(2) ? typeOf(c.raw(2)) : "u8");
  const DType precision = c.dtype("precision", isFloat(c.raw(1).dtype()) ? c.raw(1).dtype() : DType::F32);
  const auto at = [&](Value x) { return cast(cast(x, precision), widened(precision)); };
  const Value x = at(c[0]);
  const Value zero = c.given(2) ? spread(c, decoded(c.raw(2), dtypeNamed(type) ? "" : type), x) : number(x, 0);
  return saturated(at(x / spread(c, at(c[1]), x)), zero, type, c.flag("saturate", true));
}

Value dequantize(Call& c) {
  c.narrows = false;
  const auto read = [&](size_t i) { return cast(decoded(c.raw(i), c.text("from")), DType::F32); };
  const Value x = c.given(2) ? read(0) - spread(c, read(2), c.raw(0)) : read(0);
  return cast(x * spread(c, cast(c[1], DType::F32), x), c.dtype("output_dtype", c.raw(1).dtype()));
}

Results quantizeDynamically(Call& c) {
  const Axes all = ir::axesBetween(0, c[0].rank());
  const Value lowest = smaller(reshape(total(Op::ReduceMin, c[0], all), {}), 0);
  const Value span = larger(reshape(total(Op::ReduceMax, c[0], all), {}), 0) - lowest;
  const Value scale = select(equal(span, 0), 1, span / 255);
  const Value zero = saturated(-lowest / scale, number(scale, 0), "u8");
  return {saturated(c[0] / scale, zero, "u8"), scale, zero};
}

// A vector lies along the axis, which counts from the end if it is negative.
Value perPlace(Value values, Value x, int axis) {
  if (product(values.shape()) == 1) return reshape(values, {});
  return values.rank() == 1 ? along(values, wrapped(axis, x.rank()), x.rank()) : values;
}

// Sums of products of 8-bit integers are exact in float32 up to this many terms, and in float64 beyond.
DType exactFor(const Size& terms) { return provablyLess(terms, 259) ? DType::F32 : DType::F64; }

Value centred(Call& c, size_t operand, size_t zero, int axis, DType dtype) {
  const Value x = cast(c[operand], dtype);
  return c.given(zero) ? c.binary(Op::Sub, x, perPlace(cast(c[zero], dtype), x, axis)) : x;
}

// The operands of each side are its tensor and its zero point.
using Side = std::pair<size_t, size_t>;

Value integerMatmul(Call& c, Side a, Side b) {
  constexpr int64_t kRun = 256;
  const Value left = centred(c, a.first, a.second, -2, DType::F32);
  const Value right = centred(c, b.first, b.second, -1, DType::F32);
  const Size& depth = left.shape().back();
  if (!depth.isConstant() || depth.constant() > 64 * kRun || depth == 0 || right.rank() < 2)
    return cast(matmul(c.sizes, cast(left, DType::F64), cast(right, DType::F64)), DType::I32);
  c.sizes.requireEqual(depth, right.shape()[right.rank() - 2]);
  std::optional<Value> sum;
  for (int64_t start = 0; start < depth.constant(); start += kRun) {
    const int64_t count = std::min(kRun, depth.constant() - start);
    const Value part =
        cast(matmul(c.sizes, slice(left, left.rank() - 1, start, count), slice(right, right.rank() - 2, start, count)),
             DType::I32);
    sum = sum ? *sum + part : part;
  }
  return sum.value_or(left);
}

Value integerConvolution(Call& c, Side image, Side filters) {
  const Shape& shape = c.raw(filters.first).shape();
  const auto rank = static_cast<int>(shape.size());
  const DType dtype = exactFor(product(between(shape, 1, rank)));
  return cast(
      convolved(c, centred(c, image.first, image.second, 1, dtype), centred(c, filters.first, filters.second, 0, dtype),
                sweepOf(c, between(shape, 2, rank)), c.integer("group", 1)),
      DType::I32);
}

// The operands are those of QLinearMatMul and QLinearConv.
Value requantized(Call& c, Value sums, int first, int second) {
  c.narrows = false;
  const Value scale = c.binary(Op::Mul, perPlace(c[1], sums, first), perPlace(c[4], sums, second)) / reshape(c[6], {});
  return saturated(c.binary(Op::Mul, cast(sums, DType::F32), scale), reshape(c[7], {}), typeOf(c[7]));
}

}  // namespace

void addQuantization(Operators& table) {
  table.define("QuantizeLinear", quantize);
  table.define("DequantizeLinear", dequantize);
  table.define("DynamicQuantizeLinear", quantizeDynamically);
  table.define("MatMulInteger", [](Call& c) { return integerMatmul(c, {0, 2}, {1, 3}); });
  table.define("ConvInteger", [](Call& c) { return integerConvolution(c, {0, 2}, {1, 3}); });
  table.define("QLinearMatMul", [](Call& c) { return requantized(c, integerMatmul(c, {0, 2}, {3, 5}), -2, -1); });
  table.define("QLinearConv", [](Call& c) {
    const Value sums = integerConvolution(c, {0, 2}, {3, 5});
    return requantized(c, c.given(8) ? c.binary(Op::Add, sums, along(c[8], 1, sums.rank())) : sums, 1, 1);
  });
}

}  // namespace sol::onnx
