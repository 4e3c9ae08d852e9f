// The daemon's settings, which docs/administration.md describes.
#pragma once

#include <algorithm>
#include <filesystem>
#include <string>
#include <thread>
#include <vector>

#include "cache/remote/tier.h"
#include "ir/core/limits.h"
#include "support/os/channel.h"

namespace sol::daemon {

struct Limits {
  uint64_t messageBytes = kMaxFrameBytes;
  uint64_t nodes = ir::kMaxNodes;
  double compileSeconds = 3600;
  double taskSeconds = 300;
  uint64_t workerBytes = uint64_t{8} << 30U;
  double stallSeconds = 60;
  // The remaining limits are per user.
  uint64_t connections = 1024;
  uint64_t requests = 512;
  uint64_t requestBytes = uint64_t{2} << 30U;
};

// An empty path stands for its default.
struct Config {
  bool shared = false;
  std::string socket;
  std::string adminSocket;
  std::vector<std::string> pluginPath;
  uint64_t workers = std::clamp(std::thread::hardware_concurrency(), 1U, 16U);
  double drainSeconds = 60;
  double idleTuningSeconds = 60;
  std::vector<std::string> excludedGpus;  // Their UUIDs, in lower case.
  bool allowUnconfinedWorkers = false;

  std::string store;
  uint64_t storeBytes = uint64_t{10} << 30U;
  // The per-user quota in bytes. If it is 0, `sharePercent` applies.
  uint64_t shareBytes = 0;
  double sharePercent = 25;

  Limits limits;

  cache::RemoteSettings remote;
  cache::Keyring keyring;
  std::string signingKeyFile;
  std::string passwordFile;
  std::string file;  // The one that these settings came from.

  std::string logFile;
  uint64_t logBytes = 4U << 20U;
  uint64_t logFiles = 4;

  uint64_t userShare() const;
  // What no worker may read: the store, and the files that hold secrets.
  std::vector<std::string> privatePaths() const;
  // A message about a secret that every user can read, with the remedy. Empty if there is none.
  std::string exposedSecret() const;
};

// A failure names the file, the line and the cause.
Config readConfig(const std::filesystem::path& file);

// Every setting, a line each.
std::string toText(const Config& config);

}  // namespace sol::daemon
