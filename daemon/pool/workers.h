#pragma once

#include <functional>

#include "daemon/pool/worker_process.h"
#include "daemon/scheduling/fair_queue.h"

namespace sol::daemon {

using TaskKind = wire::Task::Kind;

// The pool of processes that run plugins, started on demand. A worker that crashes or hangs fails only its own task.
//
// No worker has two roles or serves two users. In a shared daemon, one that reads a client's bytes, or what a parser
// made of them, does one task: its answer then depends on those bytes alone, and other users may rely on it.
class Workers {
 public:
  explicit Workers(const Config& config);

  // Describes the parts of the workers' sandbox that the kernel does not enforce. Empty if it enforces all.
  const std::string& confinementGaps() const { return confinementGaps_; }

  // Where tasks of a kind wait for a slot. Parsing has its own, so that it never waits behind generating code.
  FairQueue& queueFor(TaskKind kind);

  // Both block until a worker has answered, so never call them on the event loop. The second is for a caller that has
  // its slot already.
  std::string run(const RequestContext& context, TaskKind kind, const PluginFile* plugin, std::string_view payload);
  std::string runInSlot(const RequestContext& context, TaskKind kind, const PluginFile* plugin,
                        std::string_view payload);

  // Calls `body` for 0 to count - 1, on as many threads as there are workers, and throws the first failure.
  void forEach(size_t count, const std::function<void(size_t)>& body) const;

  // Ends the workers that have had nothing to do for a while.
  void dismissIdle();
  // Ends one user's idle timing workers for a plugin at once.
  void dismiss(cache::User user, const PluginFile* plugin);

 private:
  using Post = std::tuple<cache::User, wire::Setup::Role, uint64_t>;  // With the plugin's serial, or 0.
  using Staff = std::list<std::pair<Post, WorkerProcess>>;

  Staff hire(cache::User user, wire::Setup::Role role, const PluginFile* plugin);
  void keep(Staff& worker);

  const Config& config_;
  const PinnedFile program_;
  FairQueue reading_;
  FairQueue generating_;
  std::mutex mutex_;
  Staff idle_;  // The one that was used last comes first.
  const std::string confinementGaps_ = run({}, TaskKind::CONFINEMENT, nullptr, "");
};

}  // namespace sol::daemon
