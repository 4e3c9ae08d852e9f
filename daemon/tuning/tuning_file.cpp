#include "daemon/tuning/tuning_record.h"
#include "sdk/error.h"

namespace sol::daemon {
namespace {

constexpr std::string_view kFormat = "SOL tuning records";
constexpr int kVersion = 1;
constexpr int kMostNesting = 16;

Json parsed(std::string_view file) {
  const auto shallow = [](int depth, auto, const auto&) {
    if (depth > kMostNesting) fail(SOL_INVALID, "it is nested more than {} deep", kMostNesting);
    return true;
  };
  try {
    return Json::parse(file, shallow);
  } catch (const Json::exception& error) {
    const std::string_view cause = error.what();
    fail(SOL_INVALID, "it is not JSON: {:.200}", cause.substr(cause.find(']') + 2));
  }
}

cache::Key keyOf(const Json& record) {
  const auto text = [&](const char* name) {
    if (!record.contains(name) || !record.at(name).is_string()) fail(SOL_INVALID, "\"{}\" must be a text", name);
    return record.at(name).get<std::string>();
  };
  const auto number = [&](const char* name) {
    if (!record.contains(name) || !record.at(name).is_number_unsigned() || record.at(name) > UINT16_MAX) {
      fail(SOL_INVALID, "\"{}\" must be a whole number from 0 to {}", name, UINT16_MAX);
    }
    return record.at(name).get<unsigned>();
  };
  const std::string problem = text("problem");
  const std::string target = text("target");
  const size_t colon = target.find(':');
  if (colon == std::string::npos) fail(SOL_INVALID, "\"target\" must be a device and an architecture, as in x86:avx2");
  cache::Target device{target.substr(0, colon), target.substr(colon + 1), text("model"), number("threads"),
                       number("schedules")};
  if (record.contains("compiler_options")) device.options = text("compiler_options");
  return cache::tuningKey(problem, device);
}

}  // namespace

std::string exportTuning(const cache::Store& store, cache::Scope scope) {
  Json records = Json::array();
  store.usageIndex().forEach(cache::Kind::Tuning, scope, [&](const cache::Entry& entry) {
    const std::optional<cache::Record> stored = store.read(entry.id, scope);
    const std::optional<TuningRecord> record = stored ? storedRecord(stored->value) : std::nullopt;
    if (!stored || !record || record->provisional) return true;
    Json& out = records.emplace_back();
    for (const auto& [label, value] : stored->fields) {
      out[label] =
          label == "threads" || label == "schedules" ? Json(std::strtoul(value.c_str(), nullptr, 10)) : Json(value);
    }
    out.update(toJson(*record));
    out.erase("provisional");
    return true;
  });
  return textOf({{"format", kFormat}, {"version", kVersion}, {"records", records}});
}

std::string importTuning(cache::Store& store, std::string_view file) {
  const Json json = parsed(file);
  if (!json.contains("format") || json.at("format") != kFormat || !json.contains("records") ||
      !json.at("records").is_array()) {
    fail(SOL_INVALID, "it is not a file from `solctl tuning export`");
  }
  if (json.value("version", Json()) != kVersion) {
    fail(SOL_INVALID, "its \"version\" is {:.20}, and this SOL reads {}", textOf(json.value("version", Json())),
         kVersion);
  }
  std::vector<std::pair<cache::Key, TuningRecord>> arrivals;
  for (const Json& record : json.at("records")) {
    try {
      arrivals.emplace_back(keyOf(record), recordFrom(record));
    } catch (const Error& error) {
      fail(SOL_INVALID, "record {}: {}", arrivals.size() + 1, error.what());
    }
  }
  uint64_t added = 0;
  uint64_t present = 0;
  for (const auto& [key, record] : arrivals) {
    const std::optional<cache::Record> stored = store.read(key.id(), std::nullopt);
    const std::optional<TuningRecord> known = stored ? storedRecord(stored->value) : std::nullopt;
    if (known && !record.supersedes(*known)) {
      ++present;
    } else if (store.put(key, textOf(toJson(record)), cache::kOwner, {.replaces = true})) {
      ++added;
    }
  }
  return textOf({{"added", added}, {"present", present}, {"too_large", arrivals.size() - added - present}});
}

}  // namespace sol::daemon
