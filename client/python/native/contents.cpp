#include "client/python/native/contents.h"

#include <algorithm>
#include <bit>
#include <string_view>

namespace sol::python {

Contents::Contents(const std::vector<std::pair<uintptr_t, size_t>>& ranges) {
  for (const auto& [address, bytes] : ranges) {
    const auto* start = std::bit_cast<const char*>(address);
    copies_.emplace_back(start, std::string(start, bytes));
  }
}

bool Contents::unchanged() const {
  return std::ranges::all_of(
      copies_, [](const auto& copy) { return std::string_view(copy.first, copy.second.size()) == copy.second; });
}

}  // namespace sol::python
