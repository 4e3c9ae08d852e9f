// Requests to the daemon: the one at SOL_SOCKET, or else this build's private one, which is started if need be.
//
// Each call has a connection of its own, so any thread or forked child may make one. If the daemon dies meanwhile, the
// request is sent again, a few times.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

namespace sol::client {

struct CompileRequest {
  std::string framework;
  std::string model;
  std::string name;
  std::string device;
  unsigned threads = 1;
  bool autotuning = true;
  bool compile = true;
  double budgetSeconds = 0;
  std::vector<int64_t> sizes;
  std::vector<int64_t> dimensions;
  unsigned determinism = 0;
};

// Any of these may throw, to give up on the request.
struct Observer {
  using Lines = std::vector<std::string>;
  std::function<void(const std::string& hash, const Lines& inputs, const Lines& outputs)> compiling;
  std::function<void(const std::string& stage, unsigned done, unsigned total)> progress;
  std::function<void()> waiting;  // Ten times a second.
};

struct Compiled {
  std::string executable;
  std::string hash;
  bool hit;
  unsigned kernelsCompiled;
  unsigned kernelHits;
  unsigned tuningTrials;
};

Compiled compile(const CompileRequest& request, const Observer& observer);

enum class Topic : uint8_t { Plugins = 1, Devices, CacheList, CacheStats };

// JSON.
std::string report(Topic topic);

// JSON: the plans of the network whose hash starts with `prefix`.
std::string explain(const std::string& prefix);
std::string kernelSource(const std::string& symbol);

// A job's token clears the cache only the first time that the daemon sees it.
void clearCache(const std::string& job = {});

// These two never start a daemon.
std::optional<std::string> status();
// Returns once the daemon has exited; false if none was running.
bool stop();

std::string socketPath();

}  // namespace sol::client
