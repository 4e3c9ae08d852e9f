// DequantizePacked: the block formats of GGUF files. A block holds the codes of 32 or 256 elements with their scales.
// In the formats that end in "_k", each run of 16 or 32 elements has a small integer scale under the block's own.
#include <algorithm>

#include "ir/library/integers.h"
#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

// The fields of all blocks at once. Each result has a row for each block, and offsets and lengths count bytes.
struct Blocks {
  Value bytes;

  Value at(int64_t offset, int64_t length) const { return cast(slice(bytes, 1, offset, length), DType::I32); }
  Value signedAt(int64_t offset, int64_t length) const { return bitcast(slice(bytes, 1, offset, length), DType::I8); }
  Value half(int64_t offset) const {
    return cast(bitcast(cast(at(offset, 1) + at(offset + 1, 1) * 256, DType::U16), DType::F16), DType::F32);
  }

  // Codes of `bits` each. In each run of bytes, the lowest bits of all bytes come first, and then the next higher ones.
  Value codes(int64_t offset, int64_t length, int bits, int64_t run) const {
    const Size count = bytes.shape()[0];
    const Value shifts = cast(ramp(*bytes.graph, 8 / bits, 2, 4), DType::I32) * bits;
    const Value shifted = binary(Op::ShiftRight, reshape(at(offset, length), {count, length / run, 1, run}), shifts);
    return reshape(binary(Op::And, shifted, (1 << bits) - 1), {count, length * 8 / bits});
  }
};

Value real(Value x) { return cast(x, DType::F32); }

// A run's factor, for each of the 256 elements of a block.
Value spread(Value factors) { return repeated(factors, 1, 256 / factors.shape()[1].constant()); }

// Eight scales or minimums of 6 bits. The first four are the low bits of the bytes at `offset`. The others have those
// bytes' high bits, above the nibbles at `nibbles` in the last four of the twelve bytes.
Value sixBitFactors(const Blocks& b, int64_t offset, int64_t nibbles) {
  const Value high = binary(Op::ShiftRight, b.at(offset, 4), 6) * 16 + slice(b.codes(12, 4, 4, 4), 1, nibbles, 4);
  return real(ir::concat({binary(Op::And, b.at(offset, 4), 63), high}, 1));
}

Value withSixBitFactors(const Blocks& b, Value codes) {
  return spread(b.half(0) * sixBitFactors(b, 4, 0)) * real(codes) - spread(b.half(2) * sixBitFactors(b, 8, 4));
}

Value twoBits(const Blocks& b) {
  const Value factors = real(b.codes(0, 16, 4, 16));
  return spread(b.half(80) * slice(factors, 1, 0, 16)) * real(b.codes(16, 64, 2, 32)) -
         spread(b.half(82) * slice(factors, 1, 16, 16));
}

Value threeBits(const Blocks& b) {
  const Value scales = real(b.codes(96, 8, 4, 8) + b.codes(104, 4, 2, 4) * 16 - 32);
  return spread(b.half(108) * scales) * real(b.codes(32, 64, 2, 32) + b.codes(0, 32, 1, 32) * 4 - 4);
}

Value sixBits(const Blocks& b) {
  const Value codes = b.codes(0, 128, 4, 64) + b.codes(128, 64, 2, 32) * 16 - 32;
  return spread(b.half(208) * real(b.signedAt(192, 16))) * real(codes);
}

Value fiveBitCodes(const Blocks& b, int64_t offset) {
  return real(b.codes(offset + 4, 16, 4, 16) + b.codes(offset, 4, 1, 1) * 16);
}

Value levelsAt(Value codes, const Shape& levels) {
  return lookUp(real(vectorOf(*codes.graph, levels)), 0, cast(codes, DType::I64));
}

Value nonlinear(Value codes) {
  return levelsAt(codes, {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113});
}

Value nonlinearInRuns(const Blocks& b) {
  const Value scales = real(b.codes(4, 4, 4, 1) + b.codes(2, 2, 2, 1) * 16 - 32);
  return spread(b.half(0) * scales) * nonlinear(b.codes(8, 128, 4, 16));
}

// The levels are twice those of float4e2m1, under half of the float8e8m0 scale. That makes 255 a number too.
Value microscaled(const Blocks& b) {
  const Value exponent = b.at(0, 1);
  const Value bits = select(less(exponent, 2), (exponent + 1) * 0x1p21, (exponent - 1) * 0x1p23);
  return bitcast(bits, DType::F32) *
         levelsAt(b.codes(1, 16, 4, 16), {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12});
}

struct Format {
  std::string_view name;
  int64_t elements;
  int64_t bytes;
  Value (*decode)(const Blocks&);
};

constexpr auto kFormats = std::to_array<Format>({
    {"gguf:q4_0", 32, 18, [](const Blocks& b) { return b.half(0) * real(b.codes(2, 16, 4, 16) - 8); }},
    {"gguf:q4_1", 32, 20, [](const Blocks& b) { return b.half(0) * real(b.codes(4, 16, 4, 16)) + b.half(2); }},
    {"gguf:q5_0", 32, 22, [](const Blocks& b) { return b.half(0) * (fiveBitCodes(b, 2) - 16); }},
    {"gguf:q5_1", 32, 24, [](const Blocks& b) { return b.half(0) * fiveBitCodes(b, 4) + b.half(2); }},
    {"gguf:q8_0", 32, 34, [](const Blocks& b) { return b.half(0) * real(b.signedAt(2, 32)); }},
    {"gguf:q2_k", 256, 84, twoBits},
    {"gguf:q3_k", 256, 110, threeBits},
    {"gguf:q4_k", 256, 144, [](const Blocks& b) { return withSixBitFactors(b, b.codes(16, 128, 4, 32)); }},
    {"gguf:q5_k", 256, 176,
     [](const Blocks& b) { return withSixBitFactors(b, b.codes(48, 128, 4, 32) + b.codes(16, 32, 1, 32) * 16); }},
    {"gguf:q6_k", 256, 210, sixBits},
    {"gguf:iq4_nl", 32, 18, [](const Blocks& b) { return b.half(0) * nonlinear(b.codes(2, 16, 4, 16)); }},
    {"gguf:iq4_xs", 256, 136, nonlinearInRuns},
    {"gguf:mxfp4", 32, 17, microscaled},
});

Value dequantizeBlocks(Call& c) {
  const std::string name = c.text("format");
  const auto* const format = std::ranges::find(kFormats, name, &Format::name);
  if (format == kFormats.end()) fail(SOL_UNSUPPORTED, "its format \"{:.40}\" is not supported", name);
  const std::vector<int64_t> given = c.integers("shape");
  require(!given.empty() && given.back() % format->elements == 0, "its last size is not a whole number of blocks");
  require(c.raw(0).dtype() == DType::U8, "its input is not of uint8");
  const Shape shape = usable(c, Shape(given.begin(), given.end()));
  const Blocks blocks{c.sizes.view(c.raw(0), {product(shape) / format->elements, format->bytes})};
  return cast(reshape(format->decode(blocks), shape), c.dtype("output_dtype", DType::F32));
}

}  // namespace

void addGguf(Operators& table) { table.define("DequantizePacked", dequantizeBlocks); }

}  // namespace sol::onnx
