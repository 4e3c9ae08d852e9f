// Entries as the store's first format has them: under their ids, and with no holders.
#pragma once

#include "cache/key.h"

namespace sol::cache {

// The letter of a kind that later formats have no use for.
inline constexpr std::string_view kFormat1History = "h";

struct OldEntry {
  Key key;
  std::string_view value;
  std::string name;
};

OldEntry readFormat1(Kind kind, std::string_view bytes);

}  // namespace sol::cache
