#include "cache/format1.h"

#include <nlohmann/json.hpp>

namespace sol::cache {

// One line of JSON has the key's fields and then a plan's name. The value follows it.
OldEntry readFormat1(Kind kind, std::string_view bytes) {
  const size_t end = bytes.find('\n');
  auto fields = nlohmann::json::parse(bytes.substr(0, end)).get<Fields>();
  std::string name = valueOf(fields, "name");
  std::erase_if(fields, [](const auto& field) { return field.first == "name"; });
  return {Key(kind, std::move(fields)), bytes.substr(end + 1), std::move(name)};
}

}  // namespace sol::cache
