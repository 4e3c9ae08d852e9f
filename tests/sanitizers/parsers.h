// For the fuzzers of framework plugins. Most mutations keep the JSON whole, so that they reach the operators.
#pragma once

#include <cstring>
#include <nlohmann/json.hpp>
#include <random>

#include "support/host/plugin_library.h"

extern "C" size_t LLVMFuzzerMutate(char* data, size_t size, size_t most);

namespace sol::fuzzing {

using Json = nlohmann::json;

inline void collect(Json& value, std::vector<Json*>& places, int depth) {
  places.push_back(&value);
  if (!value.is_structured() || depth > 20) return;
  for (Json& item : value) collect(item, places, depth + 1);
}

inline void mutate(Json& trace, std::minstd_rand& random, const std::vector<std::string>& operators) {
  static const Json kValues = Json::parse(R"([0, 1, -1, 2, 3, -3, 7, 64, 2147483647, 4294967296, 9223372036854775807,
    -9223372036854775808, 0.5, 1e300, true, false, null, "", "bool", "i64", "f16", [], [0], [-1, -1], [1, 1, 1, 1, 1],
    {"id": 0}, {"real": "nan"}, {"size": ["symbol", 0]}, ["size", 0, 0]])");
  std::vector<Json*> places;
  collect(trace, places, 0);
  Json& place = *places[random() % places.size()];
  const Json other = *places[random() % places.size()];
  const unsigned choice = random() % 4;
  if (place.is_object() && place.contains("op") && choice > 0) {
    place["op"] = operators[random() % operators.size()];
  } else if (place.is_structured() && !place.empty() && choice == 0) {
    place.erase(std::next(place.begin(), static_cast<int>(random() % place.size())));
  } else if (place.is_array() && !place.empty() && choice == 1) {
    place.push_back(Json(place.back()));
  } else {
    place = choice == 2 ? other : kValues[random() % kValues.size()];
  }
}

template <class Table>
std::vector<std::string> namesIn(const Table& table, const std::string& prefix = "") {
  std::vector<std::string> names;
  names.reserve(table.size());
  for (const auto& [name, entry] : table) names.push_back(prefix + std::string(name));
  return names;
}

inline size_t mutateJson(char* data, size_t size, size_t most, unsigned seed,
                         const std::vector<std::string>& operators) {
  std::minstd_rand random(seed);
  Json trace = Json::parse(data, data + size, nullptr, false);
  if (trace.is_discarded() || random() % 8 == 0) return LLVMFuzzerMutate(data, size, most);
  mutate(trace, random, operators);
  const std::string text = trace.dump();
  return text.size() > most ? size : text.copy(data, text.size());
}

// With the plugin that the program is linked to.
inline void parse(std::string_view model) {
  try {
    callPlugin(sol_framework_plugin()->parse, SolBytes{model.data(), model.size()});
  } catch (const Error& error) {
    if (std::strlen(error.what()) == 0) throw;
  }
}

}  // namespace sol::fuzzing
