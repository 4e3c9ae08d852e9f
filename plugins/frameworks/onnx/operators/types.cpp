// Conversions, and the types that the IR lacks.
#include <algorithm>
#include <cmath>

#include "plugins/frameworks/onnx/table.h"
#include "sdk/small_floats.h"

namespace sol::onnx {
namespace {

constexpr int kSingleMantissa = 23;
constexpr int kSingleBias = 127;

const SmallFloat& smallFloat(const std::string& type) {
  const auto* found = std::ranges::find(kSmallFloats, type, &SmallFloat::name);
  if (found == kSmallFloats.end()) fail(SOL_UNSUPPORTED, "tensors of {:.40} are not supported", type);
  return *found;
}

Value masked(Value x, int bits) { return binary(Op::And, x, bits); }

Value fromCode(Value x, const SmallFloat& f) {
  const Value code = cast(x, DType::I32);
  const Value size = masked(code, f.signBit() - 1);
  const Value normal =
      binary(Op::ShiftLeft, size + ((kSingleBias - f.bias) << f.mantissaBits), kSingleMantissa - f.mantissaBits);
  Value value =
      select(less(size, 1 << f.mantissaBits), cast(size, DType::F32) * std::ldexp(1, 1 - f.bias - f.mantissaBits),
             bitcast(normal, DType::F32));
  value = select(f.nan == 0x80 ? equal(code, f.nan) : less(f.largest, size), NAN, value);
  if (f.infinity != 0) value = select(equal(size, f.infinity), HUGE_VAL, value);
  return select(equal(masked(code, f.signBit()), 0), value, -value);
}

// Halves go to the even neighbour.
Value toCode(Value x, const SmallFloat& f, bool saturates) {
  const int dropped = kSingleMantissa - f.mantissaBits;
  const Value bits = bitcast(smaller(abs(x), 0x1p64), DType::I32);
  const Value odd = masked(binary(Op::ShiftRight, bits, dropped), 1);
  const Value normal = binary(Op::ShiftRight, bits + odd + ((1 << (dropped - 1)) - 1), dropped) -
                       ((kSingleBias - f.bias) << f.mantissaBits);
  const Value tiny = cast(rounded(abs(x) * std::ldexp(1, f.bias - 1 + f.mantissaBits)), DType::I32);
  Value size = select(less(abs(x), std::ldexp(1, 1 - f.bias)), tiny, normal);
  const int beyond = saturates || f.nan == 0 ? f.largest : f.infinity != 0 ? f.infinity : f.nan;
  size = select(isNan(x), f.nan == 0 ? f.signBit() : f.nan, select(less(f.largest, size), beyond, size));
  const Value negative = f.nan == 0x80 ? signBit(x) & ~equal(size, 0) : signBit(x);
  return cast(select(negative, binary(Op::Or, size, f.signBit()), size), DType::U8);
}

constexpr int kNanExponent = 255;

// The code is float32's exponent field, except that 0 stands for 2^-127, which is a subnormal number there.
Value fromExponent(Value x) {
  const Value code = cast(x, DType::I32);
  const Value bits = larger(binary(Op::ShiftLeft, code, kSingleMantissa), 1 << (kSingleMantissa - 1));
  return select(equal(code, kNanExponent), NAN, bitcast(bits, DType::F32));
}

Value toExponent(Value x, const std::string& rounding, bool saturates) {
  constexpr int kStep = 1 << kSingleMantissa;
  constexpr int kHalfStep = kStep / 2;
  const Value bits = smaller(masked(bitcast(x, DType::I32), INT32_MAX), kNanExponent * kStep);
  const int carry = rounding == "up" ? kStep - 1 : rounding == "nearest" ? kHalfStep : 0;
  // Between the codes 0 and 1 lie the upper half of the subnormal numbers.
  const Value subnormal = larger(bits - kHalfStep, 0) * 2;
  const Value code = binary(Op::ShiftRight, select(less(bits, kStep), subnormal, bits) + carry, kSingleMantissa);
  const Value limited = saturates ? smaller(code, kNanExponent - 1) : select(less(bits, kHalfStep), kNanExponent, code);
  return cast(select(isNan(x), kNanExponent, limited), DType::U8);
}

Value convert(Call& c, const std::string& to) {
  c.narrows = false;
  const std::string rounding = c.choice("round_mode", "up down nearest");
  if (to == kPowersOfTwo)
    return toExponent(cast(decoded(c.raw(0), c.text("from")), DType::F32), rounding, c.flag("saturate", true));
  return encoded(decoded(c.raw(0), c.text("from")), to, c.flag("saturate", true));
}

}  // namespace

Value decoded(Value x, const std::string& type) {
  if (type.empty()) return x;
  if (type == kPowersOfTwo) return fromExponent(x);
  const int bits = smallIntegerBits(type);
  if (bits == 0) return fromCode(x, smallFloat(type));
  const Value code = masked(cast(x, DType::I32), (1 << bits) - 1);
  return type.front() == 'u' ? code : code - masked(code, 1 << (bits - 1)) * 2;
}

Value encoded(Value x, const std::string& type, bool saturates) {
  if (const std::optional<DType> plain = dtypeNamed(type)) return cast(x, *plain);
  const int bits = smallIntegerBits(type);
  if (bits == 0) return toCode(cast(x, DType::F32), smallFloat(type), saturates);
  if (const auto bounds = boundsOf(type); bounds && isFloat(x.dtype())) {  // One that does not fit is 0, as in NumPy.
    x = cast(x, widened(x.dtype()));
    x = select(less(bounds->first - 1, x) & less(x, bounds->second + 1), x, 0);
  }
  return cast(masked(cast(x, DType::I32), (1 << bits) - 1), DType::U8);
}

std::optional<std::pair<double, double>> boundsOf(const std::string& type) {
  const std::optional<DType> plain = dtypeNamed(type);
  const int bits = plain && !isFloat(*plain) ? 8 * bytesOf(*plain) : smallIntegerBits(type);
  if (bits == 0) return std::nullopt;
  const double lowest = type.front() == 'u' ? 0 : -std::ldexp(1, bits - 1);
  return std::pair(lowest, lowest + std::ldexp(1, bits) - 1);
}

void addTypes(Operators& table) {
  table.define("Cast", [](Call& c) { return convert(c, c.text("to")); });
  table.define("CastLike", [](Call& c) { return convert(c, c.text("to", std::string(nameOf(c.raw(1).dtype())))); },
               {.looks = {1}});
  table.define("BitCast", [](Call& c) {
    c.narrows = false;
    const DType to = c.dtype("to", DType::U8);
    const Value x = c.raw(0).dtype() == DType::Bool ? cast(c.raw(0), DType::U8) : c.raw(0);
    return to == DType::Bool ? cast(bitcast(x, DType::U8), to) : bitcast(x, to);
  });
}

}  // namespace sol::onnx
