#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace sol {

// Numbered as in graph.capnp.
enum class DType : uint8_t { Bool, U8, I32, I64, F32, I8, I16, U16, U32, U64, F16, BF16, F64 };

struct DTypeInfo {
  enum Kind : uint8_t { Unsigned, Signed, Float };
  std::string_view name;
  int bytes;
  Kind kind;
};

inline constexpr auto kDTypes = std::to_array<DTypeInfo>({
    {"bool", 1, DTypeInfo::Unsigned},
    {"u8", 1, DTypeInfo::Unsigned},
    {"i32", 4, DTypeInfo::Signed},
    {"i64", 8, DTypeInfo::Signed},
    {"f32", 4, DTypeInfo::Float},
    {"i8", 1, DTypeInfo::Signed},
    {"i16", 2, DTypeInfo::Signed},
    {"u16", 2, DTypeInfo::Unsigned},
    {"u32", 4, DTypeInfo::Unsigned},
    {"u64", 8, DTypeInfo::Unsigned},
    {"f16", 2, DTypeInfo::Float},
    {"bf16", 2, DTypeInfo::Float},
    {"f64", 8, DTypeInfo::Float},
});

// Kernels index a tensor's elements with 32-bit lanes.
inline constexpr int64_t kMaxElements = INT32_MAX;

constexpr std::string_view nameOf(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).name; }
constexpr int bytesOf(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).bytes; }
constexpr bool isFloat(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).kind == DTypeInfo::Float; }
constexpr bool isSigned(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).kind != DTypeInfo::Unsigned; }

// The 16-bit floats are only stored and moved. Arithmetic is done in the widened dtype.
constexpr bool isHalf(DType dtype) { return dtype == DType::F16 || dtype == DType::BF16; }
constexpr DType widened(DType dtype) { return isHalf(dtype) ? DType::F32 : dtype; }

// As frameworks spell it, such as "bfloat16".
inline std::string longNameOf(DType dtype) {
  const std::string_view name = nameOf(dtype);
  if (dtype == DType::Bool) return std::string(name);
  const char* family = dtype == DType::BF16 ? "bfloat" : isFloat(dtype) ? "float" : isSigned(dtype) ? "int" : "uint";
  return family + std::to_string(8 * bytesOf(dtype));
}

constexpr DType signedOfWidth(int bytes) {
  return bytes == 8 ? DType::I64 : bytes == 4 ? DType::I32 : bytes == 2 ? DType::I16 : DType::I8;
}

constexpr std::optional<DType> dtypeNamed(std::string_view name) {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace sol
