// The commands that do more than print one of the daemon's reports.
#pragma once

#include <nlohmann/json.hpp>

#include "client/connection/daemon.h"

namespace sol::solctl {

using Json = nlohmann::ordered_json;

// It replaces invalid UTF-8, which names and paths may contain.
inline std::string textOf(const Json& report) { return report.dump(-1, ' ', false, Json::error_handler_t::replace); }

// One line for --json. It is pure ASCII, because JSON itself escapes only some of the terminal control characters.
inline std::string lineOf(const Json& report) {
  return report.dump(-1, ' ', true, Json::error_handler_t::replace) + "\n";
}

void explain(const std::string& prefix, const client::QueryOptions& query, bool json, bool withSource);
std::string renderNetwork(std::string_view report);

// Returns a report once the search is complete or the time is over. Fails if the machine stays busy.
Json tuneInSlices(const std::string& prefix, bool exhaustive, double seconds, const client::QueryOptions& query,
                  std::optional<uint32_t> remote);

// On a terminal, redraws until it is interrupted. Otherwise it prints once.
void top(const client::QueryOptions& query, bool once);

// A status report in Prometheus's text format.
std::string metricsOf(std::string_view status);

// A list of checks, each with `check`, `ok` and `detail`.
Json diagnose();
// One more check, which runs a sample of the conformance suite on that device.
Json diagnoseDevice(const std::string& name, unsigned index);

// Runs the conformance suite on a plugin's file, for some cases or models. False if it fails.
bool checkPlugin(const std::string& path, std::vector<std::string> options, const std::vector<std::string>& subjects,
                 bool json);

// The options of the commands that take a model's file.
struct ModelJob {
  std::vector<std::string> files;  // Positional input files. `inputs` has those of --input.
  std::vector<std::string> inputs;
  std::vector<std::string> shapes;
  std::string device = "cpu";
  unsigned index = 0;
  unsigned threads = 0;
  double budgetSeconds = 10;
  bool autotuning = true;
  std::string folder = ".";
  std::string via;
  std::string name;  // This, `system` and `isStatic` are for deployments.
  std::string system;
  bool isStatic = false;
};

// These three return a report.
std::string compileModel(const std::string& path, const ModelJob& job, const client::QueryOptions& query);
std::string runModel(const std::string& path, const ModelJob& job, const client::QueryOptions& query);
std::string deployModel(const std::string& path, const ModelJob& job, const client::QueryOptions& query);

// The number of the remote device that the job names, if it does.
std::optional<uint32_t> remoteOf(const ModelJob& job);

// Compiles a model file and returns its networks' hashes. A subject that is no file is returned as a hash prefix.
std::vector<std::string> hashesOf(const std::string& subject, const ModelJob& job, const client::QueryOptions& query);

}  // namespace sol::solctl
