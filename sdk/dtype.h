// The table of sol/dtypes.h, for C++.
#pragma once

#include <sol/dtypes.h>

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace sol {

#define SOL_ENUMERATOR(enumerator, ...) enumerator,
enum class DType : uint8_t { SOL_DTYPES(SOL_ENUMERATOR) };
#undef SOL_ENUMERATOR

struct DTypeInfo {
  DType dtype;
  std::string_view name;      // In the IR, such as "bf16".
  std::string_view longName;  // As frameworks spell it, such as "bfloat16".
  uint8_t code;               // DLPack's type code.
  int bytes;
};

#define SOL_INFO(enumerator, ...) DTypeInfo{DType::enumerator, __VA_ARGS__},
inline constexpr std::array kDTypes{SOL_DTYPES(SOL_INFO)};
#undef SOL_INFO

// Kernels index a tensor's elements with 32-bit lanes.
inline constexpr int64_t kMaxElements = INT32_MAX;
// The limit in a plan whose kernels count in 64 bits. No single dimension may pass kMaxElements even there.
inline constexpr int64_t kMaxWideElements = int64_t{1} << 38;
inline constexpr const char* kWideOffsets = "wide-offsets";  // The compiler option for such a plan.

constexpr const DTypeInfo& infoOf(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)); }
constexpr std::string_view nameOf(DType dtype) { return infoOf(dtype).name; }
constexpr std::string_view longNameOf(DType dtype) { return infoOf(dtype).longName; }
constexpr int bytesOf(DType dtype) { return infoOf(dtype).bytes; }
constexpr bool isFloat(DType dtype) {
  return infoOf(dtype).code == SOL_CODE_FLOAT || infoOf(dtype).code == SOL_CODE_BFLOAT;
}
constexpr bool isSigned(DType dtype) { return isFloat(dtype) || infoOf(dtype).code == SOL_CODE_INT; }

// The 16-bit floats are only stored and moved. Arithmetic is done in the widened dtype.
constexpr bool isHalf(DType dtype) { return isFloat(dtype) && bytesOf(dtype) == 2; }
constexpr DType widened(DType dtype) { return isHalf(dtype) ? DType::F32 : dtype; }

constexpr DType signedOfWidth(int bytes) {
  return bytes == 8 ? DType::I64 : bytes == 4 ? DType::I32 : bytes == 2 ? DType::I16 : DType::I8;
}

constexpr std::optional<DType> dtypeNamed(std::string_view name) {
  for (const DTypeInfo& info : kDTypes) {
    if (info.name == name) return info.dtype;
  }
  return std::nullopt;
}

constexpr std::optional<DType> dtypeOfDlpack(int code, int bits) {
  for (const DTypeInfo& info : kDTypes) {
    if (info.code == code && 8 * info.bytes == bits) return info.dtype;
  }
  return std::nullopt;
}

// The value of a floating-point element, from the low bytes of `bits`.
double decodeFloat(DType dtype, uint64_t bits);
// Rounds to the nearest, and for a 16-bit float by way of float32, as the frameworks do.
uint64_t encodeFloat(DType dtype, double value);

}  // namespace sol
