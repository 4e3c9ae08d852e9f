// Requests to the daemon that client/route.h chooses.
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
  std::string dtype;  // Empty for float32.
  std::vector<std::string> always;
  std::vector<std::string> follow;
  std::map<std::string, std::string> accumulators;
};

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
  std::vector<uint32_t> frozen;
  Precision precision;
  bool keepLayouts = false;
  bool tuneMore = false;
  std::string compilerOptions;
  std::string card;
  std::optional<uint32_t> remote;  // The number of a Remote, whose target `device` must be.
};

using Notice = std::function<void(const std::string& text)>;

// Any of these may throw, to give up on the request. The daemon then gives up too, unless others wait for the same.
struct Observer {
  using Lines = std::vector<std::string>;
  std::function<void(const std::string& hash, const Lines& inputs, const Lines& outputs)> compiling;
  std::function<void(const std::string& stage, unsigned done, unsigned total)> progress;
  std::function<void()> waiting;  // Ten times a second.
  Notice missed;                  // Why it has to be compiled.
  Notice notice;                  // A warning, such as why the system daemon is passed over. Each request repeats it.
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

// How a question about the cache is asked.
struct Manner {
  bool all = false;  // About every user's entries, which takes an administrator.
  Notice notice;
};

enum class Topic : uint8_t { Plugins = 1, Devices, CacheList, CacheStats, Activity, Health, Keys };

// These return JSON. A prefix is the start of a network's hash.
std::string report(Topic topic, const Manner& manner = {});
std::string explain(const std::string& prefix, const Manner& manner = {});
std::string show(const std::string& prefix, const Manner& manner = {});
std::string prune(double unusedSeconds, uint64_t keepBytes, const Manner& manner = {});
std::string verify(const Manner& manner = {});
std::string exportCache(const std::string& file, const Manner& manner = {});
// For administrators. It takes nothing of a file that is damaged or cut short.
std::string importCache(const std::string& file, const Notice& notice = {}, bool unverified = false);
// Goes on with the search for up to about `seconds`, and has the plans made again.
std::string tune(const std::string& prefix, bool exhaustive, double seconds, const Manner& manner = {},
                 std::optional<uint32_t> remote = {});
// These two are as the cache's, for its tuning records alone, as JSON.
std::string exportTuning(const std::string& file, const Manner& manner = {});
std::string importTuning(const std::string& file, const Notice& notice = {});

// For administrators. Jobs in hand keep the plugins that they began with. Returns the new list.
std::string reloadPlugins(const Notice& notice = {});

std::string kernelSource(const std::string& symbol, const Manner& manner = {});

// A job's token clears the cache only the first time that the daemon sees it.
void clearCache(const std::string& job = {}, const Manner& manner = {});

// These two never start a daemon.
std::optional<std::string> status(const Notice& notice = {});
// For administrators. Returns once the daemon has exited; false if none was running.
bool stop();

// Where the daemon is, unless it is the system's.
std::string socketPath();

}  // namespace sol::client
