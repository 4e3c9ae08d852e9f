#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

namespace sol {

// Numbered as in graph.capnp.
enum class DType : uint8_t { Bool, U8, I32, I64, F32 };

struct DTypeInfo {
  std::string_view name;
  int bytes;
};

inline constexpr std::array<DTypeInfo, 5> kDTypes{{{"bool", 1}, {"u8", 1}, {"i32", 4}, {"i64", 8}, {"f32", 4}}};

// Kernels index a tensor's elements with 32-bit lanes.
inline constexpr int64_t kMaxElements = INT32_MAX;

constexpr std::string_view nameOf(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).name; }
constexpr int bytesOf(DType dtype) { return kDTypes.at(static_cast<size_t>(dtype)).bytes; }
constexpr bool isFloat(DType dtype) { return dtype == DType::F32; }
constexpr bool isSigned(DType dtype) { return dtype != DType::Bool && dtype != DType::U8; }

constexpr std::optional<DType> dtypeNamed(std::string_view name) {
  for (size_t i = 0; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name) return static_cast<DType>(i);
  }
  return std::nullopt;
}

}  // namespace sol
