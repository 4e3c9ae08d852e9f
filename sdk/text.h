// Users' text in messages.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace sol {

// With its control, direction and other invisible characters spelt out, and any bytes that are not UTF-8. So it can
// neither steer a terminal, nor start a line, nor pass for other text.
std::string printable(std::string_view text);

// At most `bytes` long. If it was longer, it ends in dots, after a whole UTF-8 character.
std::string clipped(std::string_view text, size_t bytes);

// The one of `words`, which must not be empty, that the fewest edits make of `typed`.
std::string_view nearestWord(std::string_view typed, std::span<const std::string_view> words);

}  // namespace sol
