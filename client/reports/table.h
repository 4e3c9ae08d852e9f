#pragma once

#include <string>
#include <string_view>

namespace sol::client {

// Formats one of the daemon's JSON reports: a list as a table, and an object as labelled lines. Control characters are
// escaped.
std::string renderReport(std::string_view json);

}  // namespace sol::client
