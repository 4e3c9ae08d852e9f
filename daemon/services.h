#pragma once

#include <spdlog/spdlog.h>

#include "cache/remote/tier.h"
#include "daemon/activity.h"
#include "daemon/backlog.h"
#include "daemon/flights.h"
#include "daemon/plugins.h"
#include "daemon/remote_trials.h"

namespace sol::daemon {

inline std::string remoteWarning(const cache::RemoteSettings& settings, std::string_view cause) {
  return fmt::format("this machine may compile by itself what the remote cache at {} should share: {}",
                     settings.address.text(), cause);
}

// What requests share. All of it is safe on any thread, and most of it blocks.
struct Services {
  static constexpr size_t kPlansPerUser = 4;

  explicit Services(Config settings)
      : config(std::move(settings)),
        store(config.store, {config.storeBytes, config.userShare()}),
        workers(config),
        plugins(config, workers),
        confinementGaps(workers.run({}, TaskKind::CONFINEMENT, nullptr, "")) {}

  const Config config;
  cache::Store store;
  cache::RemoteTier remote{config.remote, config.keyring, [this](const std::string& cause) {
                             spdlog::warn("{}", remoteWarning(config.remote, cause));
                           }};
  Workers workers;
  LatestPlugins plugins;
  const std::string confinementGaps;
  Flights flights;
  RemoteTrials remoteTrials;
  Turns plans{config.workers + kPlansPerUser, kPlansPerUser};
  Turns chores{1, 1};  // Whatever goes through the whole store.
  Activity activity;
  Backlog backlog;
};

}  // namespace sol::daemon
