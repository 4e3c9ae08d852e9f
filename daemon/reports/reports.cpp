#include "daemon/reports/reports.h"

#include <unistd.h>

#include "daemon/messages/json.h"
#include "sdk/wire.h"
#include "support/host/installation.h"

namespace sol::daemon {
namespace {

using Topic = wire::ClientMessage::Topic;

Json pluginsOf(const Plugins& plugins) {
  Json list = Json::array();
  for (const Plugin& plugin : plugins.all()) {
    list.push_back({{"name", plugin.name},
                    {"kind", plugin.device ? "device" : "framework"},
                    {"version", plugin.version},
                    {"path", plugin.path}});
    std::vector<std::string> targets;
    for (const Device& each : plugins.targets()) {
      if (each.plugin == &plugin) targets.push_back(each.target.device + ":" + each.target.architecture);
    }
    if (!targets.empty()) list.back()["targets"] = fmt::format("{}", fmt::join(targets, " "));
    if (plugin.device && plugin.failure.empty()) {
      const auto options = vectorOf<std::string>(Decoded<wire::Description>(plugin.description)->getOptions());
      if (!options.empty()) list.back()["options"] = fmt::format("{}", fmt::join(options, " "));
    }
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
    if (!device.uuid.empty()) list.back()["uuid"] = device.uuid;
    if (!device.unavailable.empty()) list.back()["reason"] = device.unavailable;
  }
  for (const Plugin& plugin : plugins.all()) {
    if (!plugin.device || plugin.failure.empty()) continue;
    list.push_back({{"name", plugin.name}, {"index", 0}, {"available", false}, {"reason", plugin.failure}});
  }
  return list;
}

Json plansIn(const CompileServices& services, cache::Scope scope) {
  Json list = Json::array();
  std::map<cache::User, std::string> names;
  services.store.usageIndex().forEach(cache::Kind::Plan, scope, [&](const cache::Entry& plan) {
    Json& row = list.emplace_back(headingOf(plan, scope));
    row.update({{"bytes", plan.bytes}, {"used", dateOf(plan.owner(scope)->used)}});
    for (const cache::Owner& owner : plan.owners) {
      if (scope || !services.config.shared) break;
      if (!names.contains(owner.user)) names[owner.user] = nameOf(owner.user);
      row["users"].push_back(names[owner.user]);
    }
    return true;
  });
  return list;
}

Json statisticsOf(const cache::Store& store, cache::Scope scope) {
  std::map<cache::Kind, size_t> counts;
  store.usageIndex().forEach(std::nullopt, scope,
                             [&](const cache::Entry& entry) { return ++counts[entry.kind()] > 0; });
  Json statistics{{"format", cache::kFormatVersion}};
  for (const auto& [kind, name] : cache::kKinds) statistics[std::string(name)] = counts[kind];
  statistics["bytes"] = store.usageIndex().usage(scope).bytes;
  statistics["limit_bytes"] = scope ? store.quota().perUser : store.quota().total;
  return statistics;
}

Json statusOf(const CompileServices& services, size_t connections) {
  const auto [totals, jobs] = services.activity.snapshot();
  const cache::Usage usage = services.store.usageIndex().usage(std::nullopt);
  Json status{{"running", true},
              {"pid", getpid()},
              {"socket", services.config.socket},
              {"store", services.config.store},
              {"version", version()},
              {"connections", connections},
              {"jobs", jobs.size()},
              {"shared", services.config.shared},
              {"confined", services.workers.confinementGaps().empty()},
              {"uptime_seconds", std::round(secondsSince(services.activity.start))},
              {"hits", totals.hits},
              {"compiles", totals.compiles},
              {"failures", totals.failures},
              {"cancelled", totals.cancelled},
              {"refused", totals.refused},
              {"kernels_compiled", totals.kernelsCompiled},
              {"tuning_trials", totals.tuningTrials},
              {"compile_seconds", totals.secondsCompiling},
              {"saved_seconds", totals.secondsSaved},
              {"store_entries", usage.entries},
              {"store_bytes", usage.bytes},
              {"store_limit_bytes", services.store.quota().total},
              {"store_on_disk", services.store.database().durable()}};
  if (!services.remote.enabled()) return status;
  const cache::RemoteTier::Status remote = services.remote.status();
  status.update({{"remote", services.config.remote.address.text()},
                 {"remote_read_only", !services.remote.writes()},
                 {"remote_hits", remote.hits},
                 {"remote_misses", remote.misses},
                 {"remote_errors", remote.errors},
                 {"remote_refused", remote.refused},
                 {"remote_published", remote.published},
                 {"remote_read_bytes", remote.bytesRead},
                 {"remote_written_bytes", remote.bytesWritten}});
  if (!remote.problem.empty()) status["remote_problem"] = remote.problem;
  return status;
}

Json keysOf(const cache::Keyring& keyring) {
  Json keys{{"public", keyring.own ? Json(keyring.own->publicKey().text()) : Json()}, {"trusted", Json::array()}};
  for (const PublicKey& key : keyring.trusted) keys["trusted"].push_back(key.text());
  return keys;
}

// A user's requests for one network are one row. Other users' jobs are shown without their names and hashes.
Json activityOf(const CompileServices& services, cache::Scope scope, size_t connections) {
  Json rows = Json::array();
  std::map<std::pair<cache::User, std::string>, size_t> rowOf;
  for (const Activity::Job& job : services.activity.snapshot().second) {
    const auto [place, added] = rowOf.try_emplace({job.user, job.hash.empty() ? job.name : job.hash}, rows.size());
    if (!added) {
      rows[place->second]["waiters"] = rows[place->second]["waiters"].get<int>() + 1;
      continue;
    }
    const bool own = !scope || *scope == job.user;
    rows.push_back({{"user", nameOf(job.user)},
                    {"hash", own ? job.hash : ""},
                    {"name", own ? job.name : ""},
                    {"stage", job.stage},
                    {"progress", own && job.total > 0 ? fmt::format("{}/{}", job.done, job.total) : ""},
                    {"waiters", 1},
                    {"seconds", secondsSince(job.start)}});
  }
  return {{"status", statusOf(services, connections)}, {"jobs", rows}};
}

Json healthOf(CompileServices& services, cache::Scope scope) {
  Json checks = Json::array();
  const auto add = [&](std::string_view check, const std::string& problem, const std::string& otherwise) {
    checks.push_back({{"check", check}, {"ok", problem.empty()}, {"detail", problem.empty() ? otherwise : problem}});
  };
  const auto plugins = services.plugins.get();
  for (const Plugin& plugin : plugins->all()) add("plugin " + plugin.name, plugin.failure, plugin.version);
  const std::vector<Device> devices = plugins->devices();
  const auto usable = std::ranges::find(devices, "", &Device::unavailable);
  add("device", usable == devices.end() ? "none can run; `solctl devices` says why" : "",
      usable == devices.end() ? "" : usable->target.model);
  add("confinement", services.workers.confinementGaps(), "workers run under seccomp and Landlock");
  const cache::Store& store = services.store;
  add("store", store.database().durable() ? "" : "its disk is full or failing, so new entries are only kept in memory",
      fmt::format("{} of {} used", bytesText(store.usageIndex().usage(scope).bytes),
                  bytesText(scope ? store.quota().perUser : store.quota().total)));
  if (store.database().damaged())
    add("damage", "the store is damaged, and its repair needs twice its size free on the disk", "");
  if (!services.remote.enabled()) return checks;
  add("remote",
      services.config.keyring.empty() ? "remote.trusted_keys is empty, so it takes nothing" : services.remote.probe(),
      services.config.remote.address.text() + (services.remote.writes() ? "" : ", read-only"));
  return checks;
}

Json contentOf(Topic topic, CompileServices& services, cache::Scope scope, size_t connections) {
  using enum Topic;
  switch (topic) {
    case STATUS: return statusOf(services, connections);
    case PLUGINS: return pluginsOf(*services.plugins.get());
    case DEVICES: return devicesOf(*services.plugins.get());
    case CACHE_LIST: return plansIn(services, scope);
    case CACHE_STATS: return statisticsOf(services.store, scope);
    case ACTIVITY: return activityOf(services, scope, connections);
    case HEALTH: return healthOf(services, scope);
    case KEYS: return keysOf(services.config.keyring);
  }
  fail(SOL_INVALID, "this daemon has no such report");
}

}  // namespace

bool takesLong(Topic topic) {
  return topic == Topic::DEVICES || topic == Topic::HEALTH || topic == Topic::CACHE_LIST || topic == Topic::CACHE_STATS;
}

std::string report(Topic topic, CompileServices& services, cache::Scope scope, size_t connections) {
  return textOf(contentOf(topic, services, scope, connections));
}

}  // namespace sol::daemon
