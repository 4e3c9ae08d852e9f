// What is known of one problem's schedules. docs/formats.md describes its JSON.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "daemon/json.h"

namespace sol::daemon {

// How far a search goes. Each takes in the ones before.
enum class Effort : uint8_t { None, Likely, Deep, Exhaustive };

struct TuningRecord {
  struct Trial {
    std::string schedule;
    std::optional<double> seconds;  // Nothing if it could not be built, or gave another result.
  };

  std::string winner;  // Empty for the heuristic schedule.
  bool provisional = false;
  Effort effort = Effort::None;  // The search that has been completed.
  std::string family;
  std::vector<int64_t> extents;
  std::vector<Trial> trials;

  bool hasTried(const std::string& schedule) const;
  // Whether it knows more than another record of the same problem.
  bool supersedes(const TuningRecord& known) const {
    return !provisional && (known.provisional || effort > known.effort);
  }
};

// Fails with the cause for anything else.
TuningRecord recordFrom(const Json& json);
// Nothing for a value that an import has spoilt.
std::optional<TuningRecord> storedRecord(std::string_view value);
Json toJson(const TuningRecord& record);

}  // namespace sol::daemon
