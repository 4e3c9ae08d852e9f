#include "support/text/quantity.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <span>
#include <sstream>

#include "sdk/error.h"
#include "support/text/text.h"

namespace sol {
namespace {

struct Unit {
  std::string_view shown;      // Empty for a unit that is parsed but never printed.
  std::string_view spellings;  // Each between two bars.
  double factor;
};

constexpr auto kByteUnits = std::to_array<Unit>({{"bytes", "||b|byte|bytes|", 1},
                                                 {"KiB", "|k|ki|kib|", 0x1p10},
                                                 {"MiB", "|m|mi|mib|", 0x1p20},
                                                 {"GiB", "|g|gi|gib|", 0x1p30},
                                                 {"TiB", "|t|ti|tib|", 0x1p40},
                                                 {"", "|kb|", 1e3},
                                                 {"", "|mb|", 1e6},
                                                 {"", "|gb|", 1e9},
                                                 {"", "|tb|", 1e12}});

constexpr auto kTimeUnits = std::to_array<Unit>({{"s", "||s|sec|secs|second|seconds|", 1},
                                                 {"min", "|m|min|mins|minute|minutes|", 60},
                                                 {"h", "|h|hr|hrs|hour|hours|", 3600},
                                                 {"days", "|d|day|days|", 86400},
                                                 {"", "|ms|", 1e-3},
                                                 {"", "|w|week|weeks|", 7 * 86400}});

double parse(std::string_view typed, std::span<const Unit> units, double largest, std::string_view wanted) {
  std::string text;
  for (const unsigned char letter : typed) {
    const bool space = std::isspace(letter) != 0 || letter == 0xc2 || letter == 0xa0;  // A no-break space too.
    if (!space && letter != '_') text += static_cast<char>(std::tolower(letter));
  }
  const size_t digits = std::min(text.find_first_not_of("0123456789."), text.size());
  // Android's library has no from_chars for floats.
  std::istringstream reader(text.substr(0, digits));
  reader.imbue(std::locale::classic());
  double number = 0;
  const bool isNumber = (reader >> number) && reader.eof();
  const std::string_view spelling = std::string_view(text).substr(digits);
  const auto unit = std::ranges::find_if(units, [&](const Unit& each) {
    return each.spellings.find(fmt::format("|{}|", spelling)) != std::string_view::npos;
  });
  const std::string shown = printable(clipped(typed, 40));
  if (!isNumber || unit == units.end() || spelling.find('|') != std::string_view::npos) {
    fail(SOL_INVALID, "\"{}\" is not {}", shown, wanted);
  }
  if (number * unit->factor > largest) fail(SOL_INVALID, "\"{}\" is too large", shown);
  return number * unit->factor;
}

std::string textOf(double value, std::span<const Unit> units) {
  const Unit* best = units.data();
  for (const Unit& unit : units) {
    if (!unit.shown.empty() && value >= unit.factor) best = &unit;
  }
  const double number = value / best->factor;
  const double scale = number < 10 ? 100 : number < 100 ? 10 : 1;
  return fmt::format("{} {}", std::round(number * scale) / scale, best->shown);
}

}  // namespace

uint64_t parseBytes(std::string_view text) {
  return static_cast<uint64_t>(parse(text, kByteUnits, 0x1p60, R"(a size, such as "10 GiB" or "1.5G")"));
}

double parseSeconds(std::string_view text) {
  return parse(text, kTimeUnits, 3e9, R"(a duration, such as "90s", "5 min" or "30 days")");
}

std::string bytesText(uint64_t bytes) { return textOf(static_cast<double>(bytes), kByteUnits); }

std::string secondsText(double seconds) { return textOf(seconds, kTimeUnits); }

}  // namespace sol
