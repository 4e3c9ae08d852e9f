// Functions for quoting user-supplied text in messages.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace sol {

// Escapes control, direction and other invisible characters, and invalid UTF-8. The result cannot control a terminal,
// start a new line, or pass for other text.
std::string printable(std::string_view text);

// Truncates to at most `bytes`. Truncated text ends in "...", after a whole UTF-8 character.
std::string clipped(std::string_view text, size_t bytes);

// The word with the smallest edit distance from `typed`. `words` must not be empty.
std::string_view nearestWord(std::string_view typed, std::span<const std::string_view> words);

}  // namespace sol
