#include "plugins/devices/gpu/lowering/soft_float.h"

namespace sol::gpu::soft {
namespace {

using ir::Op;
using ir::Size;
using ir::loop::Builder;
using ir::loop::compute;

constexpr uint64_t kSign = uint64_t{1} << 63U;
constexpr uint64_t kInfinity = uint64_t{0x7ff} << 52U;
constexpr uint64_t kNan = kInfinity | uint64_t{1} << 51U;
constexpr uint64_t kOne = uint64_t{0x3ff} << 52U;

struct Format {
  int fraction;
  int bias;
};
constexpr Format kDouble{52, 1023};
constexpr Format kSingle{23, 127};

// significand * 2^exponent, as a u64 and an i32.
struct Scaled {
  Value significand;
  Value exponent;
};

Value bits(Value like, uint64_t value) { return like.builder->integer(DType::U64, static_cast<int64_t>(value)); }
Value whole(Value like, int value) { return like.builder->integer(DType::I32, value); }
Value operator!(Value x) { return compute(Op::Not, {x}); }
Value operator^(Value a, Value b) { return compute(Op::Xor, {a, b}); }
Value left(Value x, Value count) { return compute(Op::ShiftLeft, {x, cast(count, DType::U64)}); }
Value right(Value x, Value count) { return compute(Op::ShiftRight, {x, cast(count, DType::U64)}); }
Value clamped(Value x, int low, int high) {
  return compute(Op::Min, {compute(Op::Max, {x, whole(x, low)}), whole(x, high)});
}

Value signOf(Value x) { return x & bits(x, kSign); }
Value sizeOf(Value x) { return x & bits(x, ~kSign); }
Value isZero(Value x) { return equal(sizeOf(x), bits(x, 0)); }
Value isInfinite(Value x) { return equal(sizeOf(x), bits(x, kInfinity)); }
Value isNan(Value x) { return less(bits(x, kInfinity), sizeOf(x)); }
// The sticky bit: 1 if any of the bits that were cut off is set.
Value sticky(Value x) { return cast(cast(x, DType::Bool), DType::U64); }

Scaled unpacked(Value size, Format format = kDouble) {
  const Value field = compute(Op::Max, {size >> format.fraction, bits(size, 1)});
  return {size - ((field - bits(size, 1)) << format.fraction),
          cast(field, DType::I32) - whole(size, format.bias + format.fraction)};
}

// With the highest bit set, unless it is 0.
Scaled normalized(Scaled x) {
  for (int step = 32; step > 0; step /= 2) {
    const Value fits = less(x.significand, bits(x.exponent, uint64_t{1} << (64 - step)));
    x = {select(fits, x.significand << step, x.significand), select(fits, x.exponent - whole(fits, step), x.exponent)};
  }
  return x;
}

// Rounds the number to the format, and returns its bits, without a sign.
Value packed(Scaled number, Format format = kDouble) {
  const auto [significand, exponent] = normalized(number);
  const Value x = significand;
  const Value field = exponent + whole(x, 63 + format.bias);
  const Value dropped = whole(x, 64 - format.fraction) - compute(Op::Min, {field, whole(x, 1)});
  const Value shift = clamped(dropped, 1, 64);
  const Value kept = right(x >> 1, shift - whole(x, 1));
  const Value up = less(bits(x, kSign), left(x, whole(x, 64) - shift) | (kept & bits(x, 1)));
  const Value sum = (cast(clamped(field, 1, 2 * format.bias + 1) - whole(x, 1), DType::U64) << format.fraction) + kept +
                    cast(up, DType::U64);
  const Value infinity = bits(x, static_cast<uint64_t>(2 * format.bias + 1) << format.fraction);
  return select(equal(x, bits(x, 0)) | less(whole(x, 64), dropped), bits(x, 0), compute(Op::Min, {sum, infinity}));
}

Value add(Value a, Value b) {
  const Value swaps = less(sizeOf(a), sizeOf(b));
  const Value large = select(swaps, b, a);
  const Value small = select(swaps, a, b);
  const Scaled x = unpacked(sizeOf(large));
  const Scaled y = unpacked(sizeOf(small));
  const Value gap = clamped(x.exponent - y.exponent, 0, 63);
  const Value moved = right(y.significand << 10, gap);
  const Value aligned = moved | sticky((y.significand << 10) - left(moved, gap));
  const Value opposed = cast(signOf(a ^ b), DType::Bool);
  const Value sum = select(opposed, (x.significand << 10) - aligned, (x.significand << 10) + aligned);
  const Value sign = signOf(select(equal(sum, bits(a, 0)), a & b, large));
  const Value special = select(isInfinite(small) & opposed, bits(a, kNan), large);
  return select(less(sizeOf(large), bits(a, kInfinity)), sign | packed({sum, x.exponent - whole(a, 10)}), special);
}

// The result of a product or a quotient, given its cases.
Value settled(Value a, Value b, Value undefined, Value infinite, Value size) {
  return select(isNan(a) | isNan(b) | undefined, bits(a, kNan),
                signOf(a ^ b) | select(infinite, bits(a, kInfinity), size));
}

Value multiply(Value a, Value b) {
  const Scaled x = normalized(unpacked(sizeOf(a)));
  const Scaled y = normalized(unpacked(sizeOf(b)));
  const auto low = [&](Value v) { return v & bits(a, UINT32_MAX); };
  const Value least = low(x.significand) * low(y.significand);
  const Value first = (x.significand >> 32) * low(y.significand) + (least >> 32);
  const Value second = low(x.significand) * (y.significand >> 32) + low(first);
  const Value high = (x.significand >> 32) * (y.significand >> 32) + (first >> 32) + (second >> 32);
  const Value infinite = isInfinite(a) | isInfinite(b);
  return settled(a, b, infinite & (isZero(a) | isZero(b)), infinite,
                 packed({high | sticky(low(least | second)), x.exponent + y.exponent + whole(a, 64)}));
}

Value divide(Value a, Value b) {
  constexpr int kDigits = 58;
  Builder& builder = *a.builder;
  const Scaled x = normalized(unpacked(sizeOf(a)));
  const Scaled y = normalized(unpacked(sizeOf(b)));
  const Value divisor = y.significand >> 2;
  const Value rest = builder.variable(x.significand >> 2);
  const Value quotient = builder.variable(bits(a, 0));
  builder.loop(kDigits, [&](const Size&) {
    const Value now = builder.read(rest);
    const Value fits = !less(now, divisor);
    builder.assign(quotient, builder.read(quotient) << 1 | cast(fits, DType::U64));
    builder.assign(rest, select(fits, now - divisor, now) << 1);
  });
  const Value size =
      packed({builder.read(quotient) | sticky(builder.read(rest)), x.exponent - y.exponent - whole(a, kDigits - 1)});
  return settled(a, b, (isZero(a) & isZero(b)) | (isInfinite(a) & isInfinite(b)), isInfinite(a) | isZero(b),
                 select(isInfinite(b), bits(a, 0), size));
}

// A digit of the root for each two of the number.
Value squareRoot(Value a) {
  constexpr int kDigits = 56;
  Builder& builder = *a.builder;
  const Scaled x = normalized(unpacked(sizeOf(a)));
  const Value odd = x.exponent & whole(a, 1);
  const Value digits = builder.variable(right(x.significand, odd));
  const Value rest = builder.variable(bits(a, 0));
  const Value root = builder.variable(bits(a, 0));
  builder.loop(kDigits, [&](const Size&) {
    const Value now = builder.read(rest) << 2 | builder.read(digits) >> 62;
    const Value trial = builder.read(root) << 2 | bits(a, 1);
    const Value fits = !less(now, trial);
    builder.assign(digits, builder.read(digits) << 2);
    builder.assign(rest, select(fits, now - trial, now));
    builder.assign(root, builder.read(root) << 1 | cast(fits, DType::U64));
  });
  const Value size =
      packed({builder.read(root) | sticky(builder.read(rest)), ((x.exponent + odd) >> 1) + whole(a, 32 - kDigits)});
  return select(isZero(a) | equal(a, bits(a, kInfinity)), a, select(less(bits(a, kInfinity), a), bits(a, kNan), size));
}

Value floor(Value a) {
  const Value power = cast(sizeOf(a) >> 52, DType::I32) - whole(a, kDouble.bias);
  const Value fraction = right(bits(a, (uint64_t{1} << 52U) - 1), clamped(power, 0, 52));
  const Value negative = less(bits(a, kSign), a);
  const Value large = select(negative, a + fraction, a) & !fraction;
  return select(less(power, whole(a, 0)), signOf(a) | select(negative, bits(a, kOne), bits(a, 0)), large);
}

// In the order of the numbers, with both zeros alike.
Value rank(Value x) {
  const Value size = bitcast(sizeOf(x), DType::I64);
  return select(cast(signOf(x), DType::Bool), compute(Op::Neg, {size}), size);
}

Value compare(Op op, Value a, Value b) { return compute(op, {rank(a), rank(b)}) & !(isNan(a) | isNan(b)); }

}  // namespace

Value apply(Op op, const std::vector<Value>& operands) {
  const Value a = operands.front();
  const Value b = operands.back();
  switch (op) {
    case Op::Neg: return a ^ bits(a, kSign);
    case Op::Abs: return sizeOf(a);
    case Op::Floor: return floor(a);
    case Op::Sqrt: return squareRoot(a);
    case Op::Add: return add(a, b);
    case Op::Sub: return add(a, b ^ bits(a, kSign));
    case Op::Mul: return multiply(a, b);
    case Op::Div: return divide(a, b);
    case Op::Max: return select(compare(Op::Less, a, b) | isNan(b), b, a);
    case Op::Min: return select(compare(Op::Less, b, a) | isNan(b), b, a);
    case Op::Equal:
    case Op::Less:
    case Op::LessEqual: return compare(op, a, b);
    case Op::Select: return compute(op, operands);
    default: fail(SOL_INTERNAL, "{}: it cannot be done without float64", infoOf(op).name);
  }
}

Value widened(Value x) {
  if (x.dtype() == DType::F32) {
    const Value raw = cast(bitcast(x, DType::U32), DType::U64);
    const Value size = raw & bits(x, INT32_MAX);
    const Value finite = less(size, bits(x, 0x7f800000));
    return (raw - size) << 32 | select(finite, packed(unpacked(size, kSingle)), size << 29 | bits(x, kInfinity));
  }
  const Value raw = cast(x, DType::U64);
  const Value sign = isSigned(x.dtype()) ? signOf(raw) : bits(x, 0);
  return sign | packed({select(cast(sign, DType::Bool), compute(Op::Neg, {raw}), raw), whole(x, 0)});
}

Value narrowed(Value x, DType dtype) {
  if (dtype == DType::Bool) return !isZero(x);
  const Scaled parts = unpacked(sizeOf(x));
  if (dtype == DType::F32) {
    const Value size = select(isNan(x), bits(x, 0x7fc00000), packed(parts, kSingle));
    return bitcast(cast(signOf(x) >> 32 | size, DType::U32), dtype);
  }
  const Value size = left(right(parts.significand, clamped(compute(Op::Neg, {parts.exponent}), 0, 63)),
                          clamped(parts.exponent, 0, 63));
  return cast(select(cast(signOf(x), DType::Bool), compute(Op::Neg, {size}), size), dtype);
}

}  // namespace sol::gpu::soft
