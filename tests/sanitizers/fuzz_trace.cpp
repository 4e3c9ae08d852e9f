// The PyTorch plugin's parser. Most mutations keep the JSON whole, so that they reach the operators.
#include <cstring>
#include <nlohmann/json.hpp>
#include <random>

#include "plugins/frameworks/pytorch/table.h"
#include "sdk/library.h"

extern "C" size_t LLVMFuzzerMutate(char* data, size_t size, size_t most);

namespace {

using Json = nlohmann::json;

void collect(Json& value, std::vector<Json*>& places, int depth) {
  places.push_back(&value);
  if (!value.is_structured() || depth > 20) return;
  for (Json& item : value) collect(item, places, depth + 1);
}

void mutate(Json& trace, std::minstd_rand& random) {
  static const Json kValues = Json::parse(R"([0, 1, -1, 2, 3, -3, 7, 64, 2147483647, 4294967296, 9223372036854775807,
    -9223372036854775808, 0.5, 1e300, true, false, null, "", "bool", "i64", "f16", [], [0], [-1, -1], [1, 1, 1, 1, 1],
    {"id": 0}, {"real": "nan"}, {"size": ["symbol", 0]}, ["size", 0, 0]])");
  std::vector<Json*> places;
  collect(trace, places, 0);
  Json& place = *places[random() % places.size()];
  const Json other = *places[random() % places.size()];
  const unsigned choice = random() % 4;
  if (place.is_object() && place.contains("op") && choice > 0) {
    const auto& table = sol::pytorch::operators();
    place["op"] = "aten::" + std::string(std::next(table.begin(), static_cast<int>(random() % table.size()))->first);
  } else if (place.is_structured() && !place.empty() && choice == 0) {
    place.erase(std::next(place.begin(), static_cast<int>(random() % place.size())));
  } else if (place.is_array() && !place.empty() && choice == 1) {
    place.push_back(Json(place.back()));
  } else {
    place = choice == 2 ? other : kValues[random() % kValues.size()];
  }
}

}  // namespace

extern "C" size_t LLVMFuzzerCustomMutator(char* data, size_t size, size_t most, unsigned seed) {
  std::minstd_rand random(seed);
  Json trace = Json::parse(data, data + size, nullptr, false);
  if (trace.is_discarded() || random() % 8 == 0) return LLVMFuzzerMutate(data, size, most);
  mutate(trace, random);
  const std::string text = trace.dump();
  return text.size() > most ? size : text.copy(data, text.size());
}

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  try {
    sol::callPlugin(sol_framework_plugin()->parse, SolBytes{data, size});
  } catch (const sol::Error& error) {
    if (std::strlen(error.what()) == 0) throw;
  }
  return 0;
}
