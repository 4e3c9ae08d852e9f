#include "daemon/reports.h"

#include <unistd.h>

#include <nlohmann/json.hpp>

#include "sdk/error.h"
#include "sdk/installation.h"

namespace sol::daemon {
namespace {

using Json = nlohmann::ordered_json;

Json pluginsOf(const Plugins& plugins) {
  Json list = Json::array();
  for (const Plugin& plugin : plugins.all()) {
    list.push_back({{"name", plugin.name},
                    {"kind", plugin.device ? "device" : "framework"},
                    {"version", plugin.version},
                    {"path", plugin.path}});
    if (!plugin.failure.empty()) list.back()["error"] = plugin.failure;
  }
  return list;
}

Json devicesOf(const Plugins& plugins) {
  Json list = Json::array();
  std::map<std::string, int> counts;
  for (const Device& device : plugins.devices()) {
    list.push_back({{"name", device.target.device},
                    {"index", counts[device.target.device]++},
                    {"architecture", device.target.architecture},
                    {"model", device.target.model},
                    {"available", device.unavailable.empty()}});
    if (!device.unavailable.empty()) list.back()["reason"] = device.unavailable;
  }
  for (const Plugin& plugin : plugins.all()) {
    if (!plugin.device || plugin.failure.empty()) continue;
    list.push_back({{"name", plugin.name}, {"index", 0}, {"available", false}, {"reason", plugin.failure}});
  }
  return list;
}

Json plansIn(const cache::Store& store) {
  Json list = Json::array();
  store.forEach(cache::Kind::Plan, [&](const cache::Entry& entry) {
    std::map<std::string, std::string> fields(entry.fields.begin(), entry.fields.end());
    list.push_back({{"hash", fields["network"]},
                    {"name", fields["name"]},
                    {"target", fields["target"]},
                    {"threads", std::stoi(fields["threads"])},
                    {"bytes", entry.bytes}});
  });
  return list;
}

Json statisticsOf(const cache::Store& store) {
  Json statistics{{"format", cache::kFormatVersion}};
  size_t bytes = 0;
  for (const auto& [kind, name] : cache::kKinds) {
    size_t count = 0;
    store.forEach(kind, [&](const cache::Entry& entry) {
      ++count;
      bytes += entry.bytes;
    });
    statistics[std::string(name)] = count;
  }
  statistics["bytes"] = bytes;
  return statistics;
}

Json contentOf(wire::ClientMessage::Topic topic, const Services& services, const Status& status) {
  using enum wire::ClientMessage::Topic;
  switch (topic) {
    case STATUS:
      return {{"running", true},       {"pid", getpid()},      {"socket", status.socket},
              {"store", status.store}, {"version", version()}, {"connections", status.connections},
              {"jobs", status.jobs}};
    case PLUGINS: return pluginsOf(services.plugins);
    case DEVICES: return devicesOf(services.plugins);
    case CACHE_LIST: return plansIn(services.store);
    case CACHE_STATS: return statisticsOf(services.store);
  }
  fail(SOL_INVALID, "this daemon has no such report");
}

}  // namespace

std::string report(wire::ClientMessage::Topic topic, const Services& services, const Status& status) {
  return contentOf(topic, services, status).dump(-1, ' ', false, Json::error_handler_t::replace);
}

}  // namespace sol::daemon
