// The operators that ONNX Runtime's quantizers write.
#include "plugins/frameworks/onnx/operators/quantization.h"
#include "ir/library/layers.h"
#include "plugins/frameworks/onnx/contrib/contrib.h"

namespace sol::onnx {
namespace {

// The level of MatMulNBits at which its input may be rounded to int8.
constexpr int64_t kByteAccuracy = 4;

// The tensor at `first`, which its scale and its zero point follow.
Value valuesAt(Call& c, size_t first) {
  return ir::dequantize(c.raw(first), reshape(c[first + 1], {}), centred(c, first, first + 2, 0).zero);
}

// The scale at `first`, and the zero point after it.
Value zeroFor(Call& c, size_t first, DType dtype) {
  return c.given(first + 1) ? reshape(c.raw(first + 1), {}) : constant(c.graph, {dtype, {}}, {});
}
Value codesFor(Call& c, Value x, size_t first, DType dtype) {
  return ir::quantize(x, reshape(c[first], {}), zeroFor(c, first, dtype));
}

// One multiply-add for each operand, as ONNX Runtime has it.
Value sum(Call& c) {
  const DType dtype = c.raw(0).dtype();
  const Value zero = zeroFor(c, 6, dtype);
  Value total = cast(asUnsigned(zero), DType::F32);
  const auto factorOf = [&](size_t first) { return reshape(c[first + 1], {}) / reshape(c[6], {}); };
  for (const size_t first : {0, 3})
    total = total - cast(asUnsigned(zeroFor(c, first + 1, dtype)), DType::F32) * factorOf(first);
  const auto [a, b] = c.pair(0, 3);
  total = ir::multiplyAdd(cast(asUnsigned(a), DType::F32), factorOf(0),
                          ir::multiplyAdd(cast(asUnsigned(b), DType::F32), factorOf(3), total));
  const Value codes = saturatedByte(total + ir::kRounder);
  return dtype == DType::U8 ? codes : asSigned(codes);
}

// An operator of the standard, between a dequantized input and a quantized result.
Translate around(const char* name) {
  return [name](Call& c) {
    const std::vector<Value> operands = c.operands;
    const bool isChannelsLast = c.flag("channels_last");
    const Axes order =
        ir::withAxisAt(c.raw(0).rank(), isChannelsLast ? c.raw(0).rank() - 1 : 0, isChannelsLast ? 1 : 0);
    c.version = static_cast<int>(c.integer("opset", 13));
    c.operands = {permute(valuesAt(c, 0), order)};
    const Value result = translateAs(name, c).front();
    c.operands = operands;
    return codesFor(c, permute(result, inverse(order)), 3, c.raw(0).dtype());
  };
}

Value concatenation(Call& c) {
  std::vector<Value> parts;
  for (size_t first = 2; first < c.operands.size(); first += 3) parts.push_back(valuesAt(c, first));
  return codesFor(c, joined(c, parts, c.axis("axis", c.raw(2).rank(), 0)), 0, c.raw(2).dtype());
}

Value gemm(Call& c) {
  const auto side = [&](size_t first, const char* flag, int axis) {
    c.operands.at(first) = c.flag(flag) ? swapLastAxes(c.raw(first)) : c.raw(first);
    return centred(c, first, first + 2, axis);
  };
  const ir::Centred a = side(0, "transA", -2);
  Value sums = integerProduct(c, a, side(3, "transB", -1));
  if (c.given(6)) sums = c.binary(Op::Add, sums, c.raw(6));
  const Value factor = c.scalar("alpha", 1, c[1]) * reshape(c[1], {}) * perPlace(c[4], sums, -1);
  if (!c.given(7)) return cast(sums, DType::F32) * factor;
  return requantized(sums, factor / reshape(c[7], {}), zeroFor(c, 7, a.codes.dtype()), false);
}

Value scaledProduct(Call& c, const ir::Centred& a, Value scale, size_t b, size_t bScale, size_t bZero, size_t bias) {
  const Value sums = integerProduct(c, a, centred(c, b, bZero, -1));
  const Value result =
      c.binary(Op::Mul, cast(sums, DType::F32), c.binary(Op::Mul, scale, perPlace(c[bScale], sums, -1)));
  return c.given(bias) ? c.binary(Op::Add, result, c[bias]) : result;
}

// The codes of `bits` in each byte of the rows, with the lowest first.
Value unpacked(Call& c, Value bytes, const Size& rows, int bits) {
  const Value each = c.sizes.view(bytes, {rows, product(bytes.shape()) / rows, 1});
  const Value shifts = cast(ramp(c.graph, 8 / bits), DType::U8) * bits;
  const Value codes = binary(Op::And, binary(Op::ShiftRight, each, shifts), (1 << bits) - 1);
  return reshape(codes, {rows, product(codes.shape()) / rows});
}

Value matmulOfBlocks(Call& c) {
  const int64_t k = c.integer("K", 0);
  const int64_t n = c.integer("N", 0);
  const int64_t block = c.integer("block_size", 0);
  const auto bits = static_cast<int>(c.integer("bits", 4));
  const bool roundsInput =
      c.integer("accuracy_level", 0) == kByteAccuracy && bits == 4 && block % ir::GroupedMatmulView::kGroupUnit == 0;
  require(k > 0 && n > 0 && block > 0 && (bits == 2 || bits == 4 || bits == 8),
          "its sizes must be positive, and its bits 2, 4 or 8");
  require(c.raw(1).dtype() == DType::U8 && !c.given(4), "it takes weights of uint8, and no g_idx");
  c.sizes.requireEqual(c[0].shape().back(), k);
  const Size blocks = ir::ceilDiv(k, block);
  const Value codes = c.sizes.view(unpacked(c, c.raw(1), n, bits), {n, blocks * block});
  const Value scale = c.sizes.view(c[2], {n, blocks});
  Value weights{};
  if (c.given(3) && isFloat(c.raw(3).dtype())) {
    weights =
        (cast(codes, DType::F32) - repeated(c.sizes.view(c[3], {n, blocks}), 1, block)) * repeated(scale, 1, block);
  } else {
    const Value zero =
        c.given(3) ? slice(unpacked(c, c.raw(3), n, bits), 1, 0, blocks) : number(codes, 1 << (bits - 1));
    weights = dequantizeGroups(codes, scale, zero, 1, block, bits == 8 ? 0 : 4);
  }
  Value x = c[0];
  if (roundsInput) x = roundedInGroups(padAxis(x, x.rank() - 1, 0, blocks * block, number(x, 0)), block);
  const Value result = matmul(c.sizes, x, swapLastAxes(slice(weights, 1, 0, x.shape().back())));
  return c.given(5) ? c.binary(Op::Add, result, c[5]) : result;
}

Value gatherOfBlocks(Call& c) {
  c.narrows = false;
  const std::string coding = c.text("from");
  const auto bits = static_cast<int>(c.integer("bits", 4));
  const int64_t block = c.integer("block_size", 128);
  const int last = c.raw(0).rank() - 1;
  require(coding.empty() ? c.raw(0).dtype() == DType::U8 : boundsOf(coding).has_value(), "it takes only integers");
  require(block > 0 && (bits == 2 || bits == 4 || bits == 8), "its block must be positive, and its bits 2, 4 or 8");
  const auto read = [&](size_t i) {
    if (!coding.empty()) return codesIn(c.raw(i), coding);
    Shape shape = c.raw(i).shape();
    shape.back() = shape.back() * (8 / bits);
    return reshape(unpacked(c, c.raw(i), product(between(shape, 0, last)), bits), shape);
  };
  const int axis = c.axis("quantize_axis", last + 1, 1);
  const Value codes = read(0);
  Shape blocks = codes.shape();
  blocks[axis] = ceilDiv(blocks[axis], block);
  const Value zero = c.given(3) ? c.sizes.expand(slice(read(3), last, 0, c[2].shape().back()), blocks)
                                : number(codes, coding.empty() ? 1 << (bits - 1) : 0);
  const Value table = dequantizeGroups(codes, c.sizes.expand(c[2], blocks), zero, axis, block);
  return cast(taken(c, table, c.axis("gather_axis", last + 1, 0), c[1]), c.raw(2).dtype());
}

// The standard's layer, with its two matrices dequantized. They are stored transposed.
Results dynamicLstm(Call& c) {
  constexpr size_t kFirstScale = 8;
  for (const size_t matrix : {1, 2}) {
    const size_t scale = kFirstScale + 2 * (matrix - 1);
    const Size directions = c.raw(matrix).shape().front();
    const auto spread = [&](Value x) { return c.sizes.view(x, {directions, 1, product(x.shape()) / directions}); };
    const Value centred =
        c.binary(Op::Sub, cast(c.raw(matrix), DType::F32), cast(spread(c.raw(scale + 1)), DType::F32));
    c.operands[matrix] = swapLastAxes(c.binary(Op::Mul, centred, spread(c[scale])));
  }
  c.operands.resize(kFirstScale);
  return translateAs("LSTM", c);
}

Value convolution(Call& c) {
  if (!c.flag("channels_last")) return translateAs("QLinearConv", c).front();
  c.operands[0] = toChannelsFirst(c.raw(0));
  return toChannelsLast(translateAs("QLinearConv", c).front());
}

// What each of the codes of bitsandbytes stands for: FP4, and NF4 (Dettmers et al., "QLoRA", 2023).
constexpr std::array kFp4{0.0,  1.0 / 192,  2.0 / 3,  1.0,  1.0 / 3,  0.5,  1.0 / 6,  0.25,
                          -0.0, -1.0 / 192, -2.0 / 3, -1.0, -1.0 / 3, -0.5, -1.0 / 6, -0.25};
constexpr std::array kNf4{-1.0,
                          -0.6961928009986877,
                          -0.5250730514526367,
                          -0.39491748809814453,
                          -0.28444138169288635,
                          -0.18477343022823334,
                          -0.09105003625154495,
                          0.0,
                          0.07958029955625534,
                          0.16093020141124725,
                          0.24611230194568634,
                          0.33791524171829224,
                          0.44070982933044434,
                          0.5626170039176941,
                          0.7229568362236023,
                          1.0};

// The weights are [N, K], flattened. A byte has its first code in its high half, and a block may span rows.
Value matmulOfBnb4(Call& c) {
  c.ignore({"training_mode"});
  const int64_t k = c.integer("K", 0);
  const int64_t n = c.integer("N", 0);
  const int64_t block = c.integer("block_size", 0);
  const int64_t type = c.integer("quant_type", 1);
  require(k > 0 && n > 0 && block > 0 && (type == 0 || type == 1),
          "its sizes must be positive, and its quant_type 0 or 1");
  require(c.raw(1).dtype() == DType::U8, "it takes weights of uint8");
  require(c.flag("transB", true), "a transB of 0 is not supported");
  std::vector<Value> levels;
  for (const double level : type == 0 ? kFp4 : kNf4) levels.push_back(reshape(number(c[2], level), {1}));
  const Value bytes = c.sizes.view(c.raw(1), {ir::ceilDiv(n * k, 2)});
  const Value codes = ir::interleave({binary(Op::ShiftRight, bytes, 4), binary(Op::And, bytes, 15)}, 0);
  const Value scales = repeated(c.sizes.view(c[2], {ir::ceilDiv(n * k, block)}), 0, block);
  const Value values = lookUp(concat(levels, 0), 0, cast(slice(codes, 0, 0, n * k), DType::I64));
  const Value weights = reshape(values * slice(scales, 0, 0, n * k), {n, k});
  return matmul(c.sizes, c[0], swapLastAxes(weights));
}

}  // namespace

void addContribQuantization(Operators& table) {
  const auto define = [&](const char* name, const Translate& translate) { defineContrib(table, name, translate); };
  for (const char* name : {"QuantizeLinear", "DequantizeLinear"})
    define(name, [name](Call& c) { return translateAs(name, c); });
  for (const char* name : {"AveragePool", "GlobalAveragePool", "LeakyRelu", "Sigmoid", "Softmax"})
    define(fmt::format("QLinear{}", name).c_str(), around(name));
  define("QLinearAdd", sum);
  define("QLinearMul",
         [](Call& c) { return codesFor(c, c.binary(Op::Mul, valuesAt(c, 0), valuesAt(c, 3)), 6, c.raw(0).dtype()); });
  define("QLinearWhere", [](Call& c) {
    return codesFor(c, c.sizes.elementwise(Op::Select, {c.raw(0), valuesAt(c, 1), valuesAt(c, 4)}), 7,
                    c.raw(1).dtype());
  });
  define("QLinearConcat", concatenation);
  define("QLinearConv", convolution);
  define("QGemm", gemm);
  define("MatMulIntegerToFloat",
         [](Call& c) { return scaledProduct(c, centred(c, 0, 4, -2), perPlace(c[2], c.raw(0), -2), 1, 3, 5, 6); });
  define("DynamicQuantizeMatMul", [](Call& c) {
    const Results x = quantizeDynamically(c[0]);
    return scaledProduct(c, {x[0], x[2]}, x[1], 1, 2, 3, 4);
  });
  define("DynamicQuantizeLSTM", dynamicLstm);
  define("GatherBlockQuantized", gatherOfBlocks);
  define("MatMulNBits", matmulOfBlocks);
  define("MatMulBnb4", matmulOfBnb4);
  define("MatMulInteger16", [](Call& c) {
    const bool isUnsigned = c.raw(0).dtype() == DType::U16 && c.raw(1).dtype() == DType::U16;
    return cast(matmul(c.sizes, cast(c[0], DType::I32), cast(c[1], DType::I32)), isUnsigned ? DType::U32 : DType::I32);
  });
}

}  // namespace sol::onnx
