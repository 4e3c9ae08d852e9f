#include "daemon/tuning/tuning_record.h"

#include <algorithm>

#include "sdk/error.h"

namespace sol::daemon {
namespace {

constexpr auto kEfforts = std::to_array<std::string_view>({"none", "likely", "deep", "exhaustive"});

// The member, or `otherwise` if there is none.
Json member(const Json& object, const char* name, bool (Json::*hasType)() const noexcept, const char* type,
            const std::optional<Json>& otherwise = std::nullopt) {
  if (!object.contains(name) && otherwise) return *otherwise;
  if (!object.contains(name) || !(object.at(name).*hasType)()) fail(SOL_INVALID, "\"{}\" must be {}", name, type);
  return object.at(name);
}

}  // namespace

bool TuningRecord::hasTried(const std::string& schedule) const {
  return std::ranges::find(trials, schedule, &Trial::schedule) != trials.end();
}

TuningRecord recordFrom(const Json& json) {
  TuningRecord record{.winner = member(json, "winner", &Json::is_string, "a text"),
                      .provisional = member(json, "provisional", &Json::is_boolean, "true or false", false),
                      .family = member(json, "family", &Json::is_string, "a text", "")};
  const std::string effort = member(json, "effort", &Json::is_string, "a text", "likely");
  const auto* named = std::ranges::find(kEfforts, effort);
  if (named == kEfforts.end()) fail(SOL_INVALID, "\"effort\" must be one of {}", fmt::join(kEfforts, ", "));
  record.effort = static_cast<Effort>(named - kEfforts.begin());
  for (const Json& extent : member(json, "extents", &Json::is_array, "a list", Json::array())) {
    if (!extent.is_number_integer()) fail(SOL_INVALID, "\"extents\" must hold whole numbers");
    record.extents.push_back(extent);
  }
  for (const Json& trial : member(json, "trials", &Json::is_array, "a list", Json::array())) {
    TuningRecord::Trial& own = record.trials.emplace_back(member(trial, "schedule", &Json::is_string, "a text"));
    if (trial.contains("seconds")) own.seconds = member(trial, "seconds", &Json::is_number, "a number").get<double>();
  }
  return record;
}

std::optional<TuningRecord> storedRecord(std::string_view value) {
  try {
    return recordFrom(Json::parse(value, nullptr, false));
  } catch (const Error&) {
    return std::nullopt;
  }
}

Json toJson(const TuningRecord& record) {
  Json json{{"winner", record.winner},
            {"provisional", record.provisional},
            {"effort", kEfforts.at(static_cast<size_t>(record.effort))},
            {"family", record.family},
            {"extents", record.extents},
            {"trials", Json::array()}};
  for (const auto& [schedule, seconds] : record.trials) {
    json["trials"].push_back({{"schedule", schedule}});
    if (seconds) json["trials"].back()["seconds"] = *seconds;
  }
  return json;
}

}  // namespace sol::daemon
