#pragma once

#include <string>
#include <string_view>

namespace sol::client {

// One of the daemon's JSON reports, for people: a list as a table, and an object as labelled lines. No text in it can
// steer a terminal.
std::string renderReport(std::string_view json);

}  // namespace sol::client
