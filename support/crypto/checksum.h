#pragma once

#define XXH_INLINE_ALL
#include <fmt/format.h>
#include <xxhash.h>

#include <string>
#include <string_view>

namespace sol {

inline constexpr size_t kChecksumDigits = 32;

// XXH3-128, in hex digits. It is fast and header-only. It detects accidental damage, but not tampering.
inline std::string checksum(std::string_view bytes) {
  const XXH128_hash_t hash = XXH3_128bits(bytes.data(), bytes.size());
  return fmt::format("{:016x}{:016x}", hash.high64, hash.low64);
}

}  // namespace sol
