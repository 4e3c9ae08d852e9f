#include "ir/loop/math.h"

#include <cmath>

#include "ir/loop/series.h"

namespace sol::ir::loop {
namespace {

// Long division in base 2, in which every step is exact.
Value realRemainder(Value a, Value b) {
  Builder& builder = *a.builder;
  const int lanes = std::max(a.lanes(), b.lanes());
  const int fraction = fractionBits(a.dtype());
  const Value divisor = splat(compute(Op::Abs, {b}), lanes);
  const Value size = splat(compute(Op::Abs, {a}), lanes);
  const Value defined = less(size, number(a, HUGE_VAL)) & less(number(a, 0), divisor);
  const Value low = bitsOf(divisor) >> fraction;
  const Value zero = number(low, 0);
  const Value digits = (bitsOf(size) >> fraction) - select(equal(low, zero), number(low, -fraction), low);
  const Size steps = builder.name(
      cast(horizontal(Op::Max, select(defined, compute(Op::Max, {digits, zero}), zero)), DType::I64), Size::symbol(-1));

  const Value rest = builder.variable(size);
  const Value multiple = builder.variable(divisor);
  builder.loop(steps, [&](const Size&) {
    const Value now = builder.read(multiple);
    builder.assign(multiple, select(compute(Op::LessEqual, {now + now, size}), now + now, now));
  });
  builder.loop(steps + 1, [&](const Size&) {
    const Value now = builder.read(multiple);
    const Value left = builder.read(rest);
    builder.assign(rest, select(compute(Op::LessEqual, {now, left}), left - now, left));
    builder.assign(multiple, compute(Op::Max, {now * number(a, 0.5), divisor}));
  });
  const Value sign = bitsOf(a) - bitsOf(size);
  return select(defined, bitcast(bitsOf(builder.read(rest)) | sign, a.dtype()), number(a, NAN));
}

// Processors trap on a divisor of 0, and on the lowest number divided by -1.
Value integerDivision(Op op, Value a, Value b) {
  const Value zero = number(b, 0);
  const Value traps = isSigned(b.dtype()) ? equal(b, zero) | equal(b, number(b, -1)) : equal(b, zero);
  return select(traps, op == Op::Div ? a * b : zero, compute(op, {a, select(traps, number(b, 1), b)}));
}

// In two halves, which together may shift out every bit. LLVM 22 drops a selection between one shift and 0 for NVIDIA,
// whose instruction sees only the low 32 bits of a count.
Value shifted(Op op, Value x, Value count) {
  const int bits = 8 * bytesOf(x.dtype());
  const Value whole = select(equal(count & number(x, bits - 1), count), count, number(x, bits));
  const Value half = whole >> 1;
  return compute(op, {compute(op, {x, half}), whole - half});
}

Value hashed(Value x) {
  for (const auto [shift, factor] : kHashRounds) x = compute(Op::Xor, {x, x >> shift}) * number(x, factor);
  return x;
}

Value widen(Value x) {
  if (x.dtype() == DType::F16 && x.builder->conventions().widensFloat16) return cast(x, DType::F32);
  const Value bits = cast(bitcast(x, DType::U16), DType::I32);
  if (x.dtype() == DType::BF16) return bitcast(bits << 16, DType::F32);
  const Value rest = bits & number(bits, 0x7fff);
  const Value bias = select(less(rest, number(bits, 0x7c00)), number(bits, 112 << 23), number(bits, 224 << 23));
  const Value real = cast(rest, DType::F32);
  const Value size = select(less(rest, number(bits, 0x400)), bitsOf(real * number(real, 0x1p-24)), (rest << 13) + bias);
  return bitcast(size | (bits - rest) << 16, DType::F32);
}

// Rounds float32 to 16 bits: to nearest, ties to even.
Value narrow(Value x, DType dtype) {
  const Conventions& conventions = x.builder->conventions();
  if (dtype == DType::BF16 ? conventions.narrowsBFloat : conventions.narrowsFloat16) return cast(x, dtype);
  // A carry cannot reach the sign of a number, so bfloat16 rounds with it in place.
  const Value size = dtype == DType::BF16 ? x : compute(Op::Abs, {x});
  const Value bits = bitsOf(size);
  const auto rounded = [&](int dropped) {
    return (bits + number(bits, (1 << (dropped - 1)) - 1) + (bits >> dropped & number(bits, 1))) >> dropped;
  };
  Value result = rounded(16);
  if (dtype == DType::F16) {
    // The last digit of a number near 0.5 is worth the smallest float16.
    const Value subnormal = bitsOf(size + number(x, 0.5)) - bitsOf(number(x, 0.5));
    const Value normal = compute(Op::Min, {rounded(13) - number(bits, 112 << 10), number(bits, 0x7c00)});
    result = select(less(size, number(x, 0x1p-14)), subnormal, normal);
  }
  result = select(equal(x, x), result, number(bits, dtype == DType::F16 ? 0x7e00 : 0x7fc0));
  return bitcast(cast(dtype == DType::BF16 ? result : result | (bitsOf(x) - bits) >> 16, DType::U16), dtype);
}

}  // namespace

Value elementwise(Op op, std::vector<Value> operands) {
  const Value x = operands.front();
  switch (op) {
    case Op::Exp: return exp(x);
    case Op::Log: return log(x);
    case Op::Tanh: return tanh(x);
    case Op::Erf: return erf(x);
    case Op::Erfc: return erfc(x);
    case Op::Sin: return sin(x);
    case Op::Cos: return cos(x);
    case Op::Atan: return atan(x);
    case Op::Hash: return hashed(x);
    case Op::Div: return isFloat(x.dtype()) ? x / operands[1] : integerDivision(op, x, operands[1]);
    case Op::Rem: return isFloat(x.dtype()) ? realRemainder(x, operands[1]) : integerDivision(op, x, operands[1]);
    case Op::ShiftLeft:
    case Op::ShiftRight: return shifted(op, x, operands[1]);
    default: return compute(op, std::move(operands));
  }
}

Value convert(Value x, DType dtype) {
  if (x.dtype() == dtype) return x;
  if (isHalf(x.dtype())) x = widen(x);
  return isHalf(dtype) ? narrow(cast(x, DType::F32), dtype) : cast(x, dtype);
}

}  // namespace sol::ir::loop
