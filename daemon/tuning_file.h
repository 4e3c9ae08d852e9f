// Tuning records as the JSON file that docs/formats.md describes.
#pragma once

#include "cache/store.h"

namespace sol::daemon {

// Without the provisional ones.
std::string exportTuning(const cache::Store& store, cache::Scope scope);

// Takes nothing of a malformed file. A record gives way only to one from a deeper search. Returns a report.
std::string importTuning(cache::Store& store, std::string_view file);

}  // namespace sol::daemon
