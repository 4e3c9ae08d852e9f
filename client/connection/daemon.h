// Requests to the daemon that client/connection/route.h chooses.
//
// Each call has a connection of its own, so any thread or forked child may make one. If the daemon dies or restarts
// meanwhile, the request is sent again, a few times.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace sol::client {

// As in protocol.capnp.
struct Precision {
  enum class Purpose : uint8_t { Run, Plain, Errors, Ranges, Export, Import };

  bool quantizes() const { return dtype.starts_with("int"); }

  std::string dtype;  // Empty for float32.
  std::vector<std::string> always;
  std::vector<std::string> follow;
  std::map<std::string, std::string> accumulators;
  Purpose purpose = Purpose::Run;
};

// Where a plan is compiled for, and runs.
struct Place {
  std::string device = "cpu";  // This, `threads` and `gpu` are as in protocol.capnp.
  unsigned threads = 1;
  std::string gpu;
  std::optional<uint32_t> remote;  // The number of a Remote, whose target `device` must be.
  unsigned index = 0;
  bool zeroCopy = false;  // A framework has the tensors on that device itself.
};

// One network, as its framework's plugin gets it.
struct NetworkRequest {
  std::string model;
  std::vector<int64_t> dimensions;
  std::vector<uint32_t> frozen;
};

struct CompileRequest {
  std::string framework;
  std::string name;
  NetworkRequest network;
  Place place;
  bool autotuning = true;
  bool compile = true;
  double budgetSeconds = 0;
  unsigned determinism = 0;
  Precision precision;
  bool keepLayouts = false;
  bool tuneMore = false;
  std::string compilerOptions;
};

using Notice = std::function<void(const std::string& text)>;

// Callbacks during a compile. Any may throw to cancel it. The daemon then stops too, unless another client is waiting.
struct Observer {
  using Lines = std::vector<std::string>;
  std::function<void(const std::string& hash, const Lines& inputs, const Lines& outputs)> compiling;
  std::function<void(const std::string& stage, unsigned done, unsigned total)> progress;
  std::function<void()> waiting;  // Ten times a second.
  Notice missed;                  // Why it has to be compiled.
  Notice notice;                  // A warning, such as why the system daemon is not used. Each request repeats it.
};

struct Compiled {
  std::string executable;
  std::string hash;
  bool hit;
  unsigned kernelsCompiled;
  unsigned kernelHits;
  unsigned tuningTrials;
  std::string miss;  // Why it had to be compiled, when this user first asked for it.
};

Compiled compile(const CompileRequest& request, const Observer& observer);

// Options for the requests about the cache.
struct QueryOptions {
  bool all = false;  // About every user's entries, which takes an administrator.
  Notice notice;
};

enum class Topic : uint8_t { Plugins = 1, Devices, CacheList, CacheStats, Activity, Health, Keys };

// These return JSON. A prefix is the start of a network's hash.
std::string report(Topic topic, const QueryOptions& query = {});
std::string explain(const std::string& prefix, const QueryOptions& query = {});
std::string show(const std::string& prefix, const QueryOptions& query = {});
std::string prune(double unusedSeconds, uint64_t keepBytes, const QueryOptions& query = {});
std::string verify(const QueryOptions& query = {});
std::string exportCache(const std::string& file, const QueryOptions& query = {});
// For administrators. Imports nothing from a file that is damaged or truncated.
std::string importCache(const std::string& file, const Notice& notice = {}, bool unverified = false);
// Continues tuning for up to about `seconds`, and has the plans rebuilt.
std::string tune(const std::string& prefix, bool exhaustive, double seconds, const QueryOptions& query = {},
                 std::optional<uint32_t> remote = {});
// Like exportCache and importCache, but for the tuning records alone, as a JSON file.
std::string exportTuning(const std::string& file, const QueryOptions& query = {});
std::string importTuning(const std::string& file, const Notice& notice = {});

// For administrators. Running jobs keep the plugins that they began with. Returns the new list.
std::string reloadPlugins(const Notice& notice = {});

std::string kernelSource(const std::string& symbol, const QueryOptions& query = {});

// A job's token clears the cache only the first time that the daemon sees it.
void clearCache(const std::string& job = {}, const QueryOptions& query = {});

// The daemon's status as JSON, or nothing if none is running. Like stop(), it never starts a daemon.
std::optional<std::string> status(const Notice& notice = {});
// For administrators. Returns once the daemon has exited; false if none was running.
bool stop();

// Where the daemon is, unless it is the system's: at SOL_SOCKET, or else this build's private one.
std::string socketPath();

}  // namespace sol::client
