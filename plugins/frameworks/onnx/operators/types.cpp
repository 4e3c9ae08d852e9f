// Conversions, and the types that the IR lacks.
#include <algorithm>
#include <cmath>

#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

constexpr int kSingleMantissa = 23;
constexpr int kSingleBias = 127;

struct SmallFloat {
  std::string_view name;
  int exponentBits;
  int mantissaBits;
  int bias;
  int largest;   // The code of the largest finite number.
  int nan;       // 0 if it has none. 0x80 takes the place of -0.
  int infinity;  // 0 if it has none.

  int signBit() const { return 1 << (exponentBits + mantissaBits); }
};

constexpr auto kSmallFloats = std::to_array<SmallFloat>({
    {"float8e4m3fn", 4, 3, 7, 0x7e, 0x7f, 0},
    {"float8e4m3fnuz", 4, 3, 8, 0x7f, 0x80, 0},
    {"float8e5m2", 5, 2, 15, 0x7b, 0x7e, 0x7c},
    {"float8e5m2fnuz", 5, 2, 16, 0x7f, 0x80, 0},
    {"float6e2m3", 2, 3, 1, 0x1f, 0, 0},
    {"float6e3m2", 3, 2, 3, 0x1f, 0, 0},
    {"float4e2m1", 2, 1, 1, 7, 0, 0},
});

// 0 for any other type.
int smallIntegerBits(const std::string& type) {
  return type == "int4" || type == "uint4" ? 4 : type == "int2" || type == "uint2" ? 2 : 0;
}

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

Value convert(Call& c, const std::string& to) {
  c.narrows = false;
  c.ignore({"round_mode"});
  return encoded(decoded(c.raw(0), c.text("from")), to, c.flag("saturate", true));
}

}  // namespace

Value decoded(Value x, const std::string& type) {
  if (type.empty()) return x;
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
