// What the daemon's reports have in common.
#pragma once

#include <nlohmann/json.hpp>

#include "cache/entry.h"

namespace sol::daemon {

using Json = nlohmann::ordered_json;

// Users' names need not be UTF-8.
std::string textOf(const Json& json);

// In UTC, as ISO 8601 writes it.
std::string dateOf(int64_t timestamp);

// The account's name, or else its number.
std::string nameOf(cache::User user);

// What identifies a plan.
Json headingOf(const cache::Entry& plan, cache::Scope scope);

}  // namespace sol::daemon
