// ASCII text functions that ignore the locale.
#pragma once

#include <algorithm>
#include <string>
#include <string_view>

namespace sol {

// Without the spaces and line ends around it.
inline std::string_view trimmed(std::string_view text) {
  constexpr std::string_view kBlanks = " \t\r\n";
  text = text.substr(0, text.find_last_not_of(kBlanks) + 1);
  return text.substr(std::min(text.size(), text.find_first_not_of(kBlanks)));
}

inline std::string lowered(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return lower;
}

}  // namespace sol
