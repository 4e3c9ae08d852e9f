#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace sol::python {

// A copy of some ranges of memory, which shows whether any has been written. Its owner keeps them alive.
class Contents {
 public:
  // Addresses, each with a count of bytes.
  explicit Contents(const std::vector<std::pair<uintptr_t, size_t>>& ranges);

  bool unchanged() const;

 private:
  std::vector<std::pair<const char*, std::string>> copies_;
};

}  // namespace sol::python
