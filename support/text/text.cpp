#include "support/text/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>
#include <utility>
#include <vector>

namespace sol {
namespace {

size_t editsBetween(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t best = std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

}  // namespace

std::string printable(std::string_view text) {
  // fmt's debug format gives a quoted string literal. The loop drops the quotes, and unescapes quotes and backslashes.
  const std::string literal = fmt::format("{:?}", text);
  std::string shown;
  for (size_t i = 1; i + 1 < literal.size(); ++i) {
    if (literal[i] == '\\' && (literal[i + 1] == '"' || literal[i + 1] == '\\')) ++i;
    shown += literal[i];
  }
  return shown;
}

std::string clipped(std::string_view text, size_t bytes) {
  constexpr std::string_view kDots = "...";
  if (text.size() <= bytes) return std::string(text);
  size_t end = bytes - kDots.size();
  while (end > 0 && (static_cast<unsigned char>(text[end]) & 0xc0U) == 0x80U) --end;
  return std::string(text.substr(0, end)).append(kDots);
}

std::string_view nearestWord(std::string_view typed, std::span<const std::string_view> words) {
  return *std::ranges::min_element(words, {}, [&](std::string_view word) { return editsBetween(typed, word); });
}

}  // namespace sol
