// The commands that do more than print one of the daemon's reports.
#pragma once

#include <nlohmann/json.hpp>

#include "client/daemon.h"

namespace sol::solctl {

using Json = nlohmann::ordered_json;

// One line for --json. It is ASCII, because JSON itself escapes only some of the characters that steer a terminal.
inline std::string lineOf(const Json& report) {
  return report.dump(-1, ' ', true, Json::error_handler_t::replace) + "\n";
}

void explain(const std::string& prefix, const client::Manner& manner, bool json, bool withSource);
std::string renderNetwork(std::string_view report);

// Returns a report once the search is complete or the time is over. Fails if the machine stays busy.
Json tuneInSlices(const std::string& prefix, bool exhaustive, double seconds, const client::Manner& manner,
                  std::optional<uint32_t> remote);

// Redraws a terminal until it is interrupted. Anything else gets one picture.
void top(const client::Manner& manner, bool once);

// A status report in Prometheus's text format.
std::string metricsOf(std::string_view status);

// A list of checks, each with `check`, `ok` and `detail`.
Json diagnose();
// One more, for which a share of the conformance suite runs on that device.
Json diagnoseDevice(const std::string& name, unsigned index);

// Runs the conformance suite on a plugin's file, for some cases or models. False if it fails.
bool checkPlugin(const std::string& path, std::vector<std::string> options, const std::vector<std::string>& subjects,
                 bool json);

}  // namespace sol::solctl
