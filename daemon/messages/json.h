// What the daemon's reports have in common.
#pragma once

#include <nlohmann/json.hpp>

#include "cache/store/entry.h"

namespace sol::daemon {

using Json = nlohmann::ordered_json;

// Serializes JSON. It replaces invalid UTF-8, which users' names for networks may contain.
std::string textOf(const Json& json);

// In UTC, as ISO 8601 writes it.
std::string dateOf(int64_t timestamp);

// The account's name, or else its number.
std::string nameOf(cache::User user);

// The fields that identify a plan in a report.
Json headingOf(const cache::Entry& plan, cache::Scope scope);

}  // namespace sol::daemon
