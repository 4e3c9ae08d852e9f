// A tuning record: the schedules that were tried for one problem, and the winner. docs/formats.md describes its JSON.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "cache/store/store.h"
#include "daemon/messages/json.h"

namespace sol::daemon {

// How far a search goes. Each level includes the ones before.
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

// Parses a record, and fails with the cause if it is malformed.
TuningRecord recordFrom(const Json& json);
// Parses a stored record. Returns nothing if it is malformed, as an imported one may be.
std::optional<TuningRecord> storedRecord(std::string_view value);
Json toJson(const TuningRecord& record);

// Writes the records as the JSON file that docs/formats.md describes, without the provisional ones.
std::string exportTuning(const cache::Store& store, cache::Scope scope);

// Takes nothing of a malformed file. A record gives way only to one from a deeper search. Returns a report.
std::string importTuning(cache::Store& store, std::string_view file);

}  // namespace sol::daemon
