#include "client/solctl/casts.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <optional>

#include "sdk/error.h"
#include "sdk/small_floats.h"

namespace sol::solctl {
namespace {

using program::Array;

constexpr int kExponentBias = 127;
constexpr int kNanExponent = 255;

const SmallFloat& formatOf(std::string_view coding) {
  const auto* const found = std::ranges::find(kSmallFloats, coding, &SmallFloat::name);
  if (found == kSmallFloats.end()) fail(SOL_UNSUPPORTED, "arrays of {:.40} are not supported", coding);
  return *found;
}

double numberFor(int code, std::string_view coding) {
  if (coding == kPowersOfTwo) return code == kNanExponent ? NAN : std::ldexp(1, code - kExponentBias);
  const SmallFloat& f = formatOf(coding);
  const int size = code & (f.signBit() - 1);
  const double sign = (code & f.signBit()) == 0 ? 1 : -1;
  if (f.infinity != 0 && size == f.infinity) return sign * HUGE_VAL;
  if (size > f.largest || (f.nan == f.signBit() && code == f.nan)) return NAN;
  const int exponent = std::max(size >> f.mantissaBits, 1);
  return sign * std::ldexp(size - ((exponent - 1) << f.mantissaBits), exponent - f.bias - f.mantissaBits);
}

// The nearest, with halves going to the even code. Past the range it is infinity or NaN, if the format has either.
int codeFor(double number, const SmallFloat& f) {
  if (std::isnan(number)) return f.nan == 0 ? f.signBit() : f.nan;
  const double magnitude = std::min(std::abs(number), 0x1p64);
  const int exponent = std::max(std::ilogb(magnitude), 1 - f.bias);
  int size = static_cast<int>(std::nearbyint(std::ldexp(magnitude, f.mantissaBits - exponent))) +
             ((exponent + f.bias - 1) << f.mantissaBits);
  if (size > f.largest) size = f.infinity != 0 ? f.infinity : f.nan != 0 ? f.nan : f.largest;
  const bool lacksNegativeZero = f.nan == f.signBit();
  return std::signbit(number) && (size != 0 || !lacksNegativeZero) ? size | f.signBit() : size;
}

// The nearest power of two, with halves going up.
int exponentFor(double number) {
  if (!(number > 0) || number >= 0x1.8p127) return kNanExponent;
  const int exponent = std::ilogb(number);
  return std::max(exponent + (std::ldexp(number, -exponent) < 1.5 ? 0 : 1) + kExponentBias, 0);
}

// A long double holds every integer of 64 bits.
long double elementOf(const Array& x, int64_t position) {
  if (isFloat(x.dtype)) return x.real(position);
  const int64_t value = x.integer(position);
  return isSigned(x.dtype) ? static_cast<long double>(value) : static_cast<long double>(static_cast<uint64_t>(value));
}

// In two's complement. Nothing if the number is not whole, or does not fit.
std::optional<uint64_t> integerFor(long double number, int bits, bool hasSign) {
  const long double lowest = hasSign ? -std::ldexp(1.0L, bits - 1) : 0;
  if (std::trunc(number) != number || number < lowest || number >= lowest + std::ldexp(1.0L, bits)) return std::nullopt;
  const uint64_t all = number < 0 ? static_cast<uint64_t>(static_cast<int64_t>(number)) : static_cast<uint64_t>(number);
  return all & (~uint64_t{0} >> (64 - bits));
}

std::optional<uint64_t> bitsFor(long double number, DType dtype, std::string_view coding) {
  if (isFloat(dtype)) return encodeFloat(dtype, static_cast<double>(number));
  if (coding.empty()) return integerFor(number, dtype == DType::Bool ? 1 : 8 * bytesOf(dtype), isSigned(dtype));
  if (const int bits = smallIntegerBits(coding); bits != 0) return integerFor(number, bits, coding.front() != 'u');
  const auto real = static_cast<double>(number);
  return coding == kPowersOfTwo ? exponentFor(real) : codeFor(real, formatOf(coding));
}

}  // namespace

Array asInput(const Array& given, DType dtype, std::string_view coding, std::string_view name) {
  if (given.dtype == dtype && coding.empty()) return given;
  Array result = Array::blank(dtype, given.shape);
  const int width = bytesOf(dtype);
  for (int64_t i = 0, count = given.count(); i < count; ++i) {
    const std::optional<uint64_t> bits = bitsFor(elementOf(given, i), dtype, coding);
    if (!bits) {
      fail(SOL_INVALID, "the input \"{:.200}\" takes {}, which cannot hold these values of {}", name,
           coding.empty() ? longNameOf(dtype) : coding, longNameOf(given.dtype));
    }
    std::memcpy(result.data.get() + i * width, &*bits, width);
  }
  return result;
}

Array asNumbers(const Array& output, std::string_view coding) {
  if (coding.empty()) return output;
  const int bits = smallIntegerBits(coding);
  const std::span codes(reinterpret_cast<const uint8_t*>(output.data.get()), output.count());
  if (bits == 0) {
    Array result = Array::blank(DType::F32, output.shape);
    std::ranges::transform(codes, reinterpret_cast<float*>(result.data.get()),
                           [&](int code) { return static_cast<float>(numberFor(code, coding)); });
    return result;
  }
  const int signBit = coding.front() == 'u' ? 0 : 1 << (bits - 1);
  Array result = Array::blank(signBit == 0 ? DType::U8 : DType::I8, output.shape);
  std::ranges::transform(codes, result.data.get(), [&](int code) {
    return static_cast<char>((code & ((1 << bits) - 1)) - (code & signBit) * 2);
  });
  return result;
}

}  // namespace sol::solctl
