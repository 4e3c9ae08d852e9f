#pragma once

#include <spdlog/spdlog.h>

#include "daemon/compile/sharing.h"
#include "daemon/scheduling/activity.h"
#include "daemon/scheduling/tuning_backlog.h"
#include "daemon/tuning/build_services.h"

namespace sol::daemon {

// The daemon-wide services for making whole plans, on top of those for building kernels.
struct CompileServices : BuildServices {
  static constexpr size_t kPlansPerUser = 4;

  using BuildServices::BuildServices;

  cache::RemoteTier remote{config.remote, config.keyring, [this](const std::string& cause) {
                             spdlog::warn("{}", remoteWarning(config.remote, cause));
                           }};
  LatestPlugins plugins{config, workers};
  FairQueue plans{config.workers + kPlansPerUser, kPlansPerUser};
  Activity activity;
  TuningBacklog backlog;
};

}  // namespace sol::daemon
