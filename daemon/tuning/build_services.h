#pragma once

#include "cache/store/store.h"
#include "daemon/pool/remote_trials.h"

namespace sol::daemon {

// The daemon-wide services for building and tuning kernels. All are thread-safe, and most of them block.
struct BuildServices {
  explicit BuildServices(Config settings)
      : config(std::move(settings)), store(config.store, {config.storeBytes, config.userShare()}), workers(config) {}

  const Config config;
  cache::Store store;
  Workers workers;
  SingleFlight singleFlight;
  RemoteTrials remoteTrials;
};

}  // namespace sol::daemon
