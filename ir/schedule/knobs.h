// Structs of whole numbers, such as schedules, written as "name=value name=value". Tuning records store that text.
#pragma once

#include <algorithm>
#include <charconv>
#include <span>
#include <sstream>

#include "sdk/error.h"

namespace sol::ir {

template <class Owner>
struct Knob {
  std::string_view name;
  int Owner::* field;
  int most;
  bool powerOfTwo = false;  // Checked only where the knob is required.
};

// Leaves out those that are 0.
template <class Owner>
std::string knobsText(const Owner& owner, std::span<const Knob<Owner>> knobs) {
  std::string text;
  for (const Knob<Owner>& knob : knobs) {
    if (owner.*knob.field != 0) text += fmt::format("{}{}={}", text.empty() ? "" : " ", knob.name, owner.*knob.field);
  }
  return text;
}

template <class Owner>
Owner parseKnobs(std::string_view text, std::span<const Knob<Owner>> knobs) {
  Owner owner{};
  std::istringstream words{std::string(text)};
  for (std::string word; words >> word;) {
    const size_t sign = word.find('=');
    const auto knob = std::ranges::find(knobs, std::string_view(word).substr(0, sign), &Knob<Owner>::name);
    if (knob == knobs.end() || sign == std::string::npos) fail(SOL_INVALID, "\"{:.64}\" sets no knob", word);
    int& value = owner.*knob->field;
    const char* const end = word.data() + word.size();
    const auto [stop, error] = std::from_chars(word.data() + sign + 1, end, value);
    if (error != std::errc() || stop != end || value < 0 || value > knob->most)
      fail(SOL_INVALID, "\"{:.64}\" is not from 0 to {}", word, knob->most);
  }
  return owner;
}

}  // namespace sol::ir
