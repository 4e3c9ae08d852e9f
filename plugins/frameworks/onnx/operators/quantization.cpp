// The standard's operators for quantized tensors.
#include "plugins/frameworks/onnx/operators/quantization.h"

namespace sol::onnx {
namespace {

// A scale or a zero point: one for all, one for each place along the axis, or one for each block of places.
Value spread(Call& c, Value values, Value x) {
  c.ignore({"axis"});
  const int64_t block = c.integer("block_size", 0);
  if (product(values.shape()) == 1) return reshape(values, {});
  const int axis = c.axis("axis", x.rank(), 1);
  if (block <= 0) {
    c.sizes.requireEqual(product(values.shape()), x.shape()[axis]);
    return along(values, axis, x.rank());
  }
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
  if ((type == "u8" || type == "i8") && precision == DType::F32) {
    c.ignore({"saturate"});
    const Value none = constant(c.graph, {type == "u8" ? DType::U8 : DType::I8, {}}, {});
    return ir::quantize(x, spread(c, at(c[1]), x), c.given(2) ? spread(c, cast(c.raw(2), none.dtype()), x) : none);
  }
  const Value zero = c.given(2) ? spread(c, decoded(c.raw(2), dtypeNamed(type) ? "" : type), x) : number(x, 0);
  return saturated(at(x / spread(c, at(c[1]), x)), zero, type, c.flag("saturate", true));
}

Value ofIntegers(Call& c, const std::string& type) {
  const auto read = [&](size_t i) { return codesIn(c.raw(i), type); };
  const Value codes = read(0);
  const Value scale = cast(c[1], DType::F32);
  const int bits = type.empty() ? 0 : 4;
  std::optional<Value> zero = c.given(2) ? std::optional(cast(read(2), codes.dtype())) : std::nullopt;
  const int64_t block = c.integer("block_size", 0);
  if (block <= 0 || product(scale.shape()) == 1)
    return ir::dequantize(codes, spread(c, scale, codes), zero ? std::optional(spread(c, *zero, codes)) : zero, bits);
  const int axis = c.axis("axis", codes.rank(), 1);
  Shape blocks = codes.shape();
  blocks[axis] = ceilDiv(blocks[axis], block);
  if (zero) zero = c.sizes.expand(*zero, blocks);
  return dequantizeGroups(codes, c.sizes.expand(scale, blocks), zero, axis, block, bits);
}

Value dequantize(Call& c) {
  c.narrows = false;
  const std::string type = c.text("from");
  const DType dtype = c.dtype("output_dtype", c.raw(1).dtype());
  if (type.empty() ? !isFloat(c.raw(0).dtype()) : boundsOf(type).has_value()) return cast(ofIntegers(c, type), dtype);
  const auto read = [&](size_t i) { return cast(decoded(c.raw(i), type), DType::F32); };
  const Value x = c.given(2) ? read(0) - spread(c, read(2), c.raw(0)) : read(0);
  return cast(x * spread(c, cast(c[1], DType::F32), x), dtype);
}

}  // namespace

Value codesIn(Value x, const std::string& coding) {
  return coding.empty() ? x : cast(decoded(x, coding), coding[0] == 'u' ? DType::U8 : DType::I8);
}

Results quantizeDynamically(Value x) {
  const auto [low, high] = rangeOf(x, ir::axesBetween(0, x.rank()));
  const Value span = reshape(high - low, {});
  const Value scale = select(equal(span, 0), 1, span / 255);
  const Value zero = ir::quantize(-reshape(low, {}), scale, constant(*x.graph, {DType::U8, {}}, {}));
  return {ir::quantize(x, scale, zero), scale, zero};
}

Value perPlace(Value values, Value x, int axis) {
  if (product(values.shape()) == 1) return reshape(values, {});
  return values.rank() == 1 ? along(values, wrapped(axis, x.rank()), x.rank()) : values;
}

ir::Centred centred(Call& c, size_t codes, size_t zero, int axis) {
  const Value x = c.raw(codes);
  require(x.dtype() == DType::U8 || x.dtype() == DType::I8, "it takes only uint8 and int8");
  if (!c.given(zero)) return {x};
  require(c.raw(zero).dtype() == x.dtype(), "a zero point has another type than its tensor");
  return {x, x.rank() < 2 ? reshape(c.raw(zero), {}) : perPlace(c.raw(zero), x, axis)};
}

Value integerProduct(Call& c, const ir::Centred& a, const ir::Centred& b) {
  if (a.codes.rank() == 1 || b.codes.rank() == 1) {
    const auto wide = [](const ir::Centred& x) {
      return cast(ir::dequantize(x.codes, std::nullopt, x.zero), DType::I32);
    };
    return matmul(c.sizes, wide(a), wide(b));
  }
  c.sizes.requireEqual(a.codes.shape().back(), b.codes.shape()[b.codes.rank() - 2]);
  if (b.codes.rank() == 2) return integerMatmul(a, b);
  const Shape batch = c.sizes.commonShape(
      {between(a.codes.shape(), 0, a.codes.rank() - 2), between(b.codes.shape(), 0, b.codes.rank() - 2)});
  return ir::integerMatmul({withLeading(a.codes, batch), a.zero}, {withLeading(b.codes, batch), b.zero});
}

// The sum of the exact product and kRounder is rounded just once, as the float64 of ONNX's reference is.
Value requantized(Value sums, Value factor, Value zero, bool roundsWithZero) {
  const Value shift = cast(asUnsigned(zero), DType::F32);
  const Value rounder = number(shift, ir::kRounder);
  const Value product = ir::multiplyAdd(cast(sums, DType::F32), factor, roundsWithZero ? rounder + shift : rounder);
  const Value codes = saturatedByte(roundsWithZero ? product : product + shift);
  return zero.dtype() == DType::U8 ? codes : asSigned(codes);
}

namespace {

// The operands of each side are its tensor and its zero point.
using Side = std::pair<size_t, size_t>;

Value integerConvolution(Call& c, Side image, Side filters) {
  ir::Centred x = centred(c, image.first, image.second, 1);
  const ir::Centred weights = centred(c, filters.first, filters.second, 0);
  require(!x.zero || x.zero->rank() == 0, "its input takes a single zero point");
  Sweep sweep = sweepOf(c, between(weights.codes.shape(), 2, weights.codes.rank()));
  x.codes = withVariablePadding(croppedToSame(x.codes, sweep, true), sweep, x.zero.value_or(number(x.codes, 0)));
  const ir::Node like = convolved(c, converted(x.codes), converted(weights.codes), sweep, c.integer("group", 1)).node();
  return ir::integerConvolution(x, weights, like.attributes, like.type.shape);
}

// The operands are those of QLinearMatMul and QLinearConv. ONNX's reference adds the zero point before it rounds for
// the second, and afterwards for the first.
Value requantizedResult(Call& c, Value sums, bool convolves) {
  c.narrows = false;
  const Value scales =
      c.binary(Op::Mul, perPlace(c[1], sums, convolves ? 1 : -2), perPlace(c[4], sums, convolves ? 1 : -1));
  return requantized(sums, scales / reshape(c[6], {}), centred(c, 7, 7, 0).zero.value_or(c.raw(7)), convolves);
}

}  // namespace

void addQuantization(Operators& table) {
  table.define("QuantizeLinear", quantize);
  table.define("DequantizeLinear", dequantize);
  table.define("DynamicQuantizeLinear", [](Call& c) { return quantizeDynamically(c[0]); });
  table.define("MatMulInteger", [](Call& c) { return integerProduct(c, centred(c, 0, 2, -2), centred(c, 1, 3, -1)); });
  table.define("ConvInteger", [](Call& c) { return cast(integerConvolution(c, {0, 2}, {1, 3}), DType::I32); });
  table.define("QLinearMatMul", [](Call& c) {
    return requantizedResult(c, integerProduct(c, centred(c, 0, 2, -2), centred(c, 3, 5, -1)), false);
  });
  table.define("QLinearConv", [](Call& c) {
    const Value sums = integerConvolution(c, {0, 2}, {3, 5});
    return requantizedResult(
        c, c.given(8) ? c.binary(Op::Add, sums, cast(along(c[8], 1, sums.rank()), sums.dtype())) : sums, true);
  });
}

}  // namespace sol::onnx
