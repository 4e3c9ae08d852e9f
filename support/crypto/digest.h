#pragma once

#include <string>
#include <string_view>

namespace sol {

// BLAKE2b-256 of the two strings concatenated, as 64 hex digits.
std::string digest(std::string_view first, std::string_view second = "");

inline constexpr size_t kDigestDigits = 64;

// The digits that logs show.
inline std::string abbreviated(std::string_view hash) { return std::string(hash.substr(0, 8)); }

}  // namespace sol
