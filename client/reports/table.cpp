#include "client/reports/table.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "support/crypto/digest.h"
#include "support/text/quantity.h"
#include "support/text/text.h"

namespace sol::client {
namespace {

using Json = nlohmann::ordered_json;
using Row = std::vector<std::string>;

std::string cellOf(const std::string& key, const Json& value) {
  if (value.is_null()) return "none";
  if (value.is_boolean()) return value.get<bool>() ? "yes" : "no";
  if (value.is_number() && key.ends_with("bytes")) return bytesText(value.get<uint64_t>());
  if (value.is_number() && key.ends_with("seconds")) return secondsText(value.get<double>());
  if (value.is_array()) {
    Row items;
    for (const Json& item : value) items.push_back(cellOf(key, item));
    return fmt::format("{}", fmt::join(items, ", "));
  }
  if (!value.is_string()) return printable(value.dump());
  return printable(key == "hash" ? abbreviated(value.get<std::string>()) : value.get<std::string>());
}

std::vector<Row> rowsOf(const Json& report) {
  std::vector<Row> rows;
  if (report.is_object()) {
    for (const auto& [key, value] : report.items()) rows.push_back({printable(key), cellOf(key, value)});
    return rows;
  }
  Row keys;
  for (const Json& entry : report) {
    for (const auto& item : entry.items()) {
      if (std::ranges::find(keys, item.key()) == keys.end()) keys.push_back(item.key());
    }
  }
  std::ranges::transform(keys, std::back_inserter(rows.emplace_back()), printable);
  for (const Json& entry : report) {
    rows.emplace_back();
    for (const std::string& key : keys) rows.back().push_back(entry.contains(key) ? cellOf(key, entry[key]) : "");
  }
  return rows;
}

}  // namespace

std::string renderReport(std::string_view json) {
  const Json report = Json::parse(json);
  if (report.empty()) return "none\n";
  const std::vector<Row> rows = rowsOf(report);
  std::vector<size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (size_t i = 0; i < row.size(); ++i) widths[i] = std::max(widths[i], row[i].size());
  }
  std::string text;
  for (const Row& row : rows) {
    std::string line;
    for (size_t i = 0; i < row.size(); ++i) line += fmt::format("{:{}}  ", row[i], widths[i]);
    text += line.substr(0, line.find_last_not_of(' ') + 1) + "\n";
  }
  return text;
}

}  // namespace sol::client
