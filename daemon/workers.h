#pragma once

#include <functional>

#include "daemon/turns.h"
#include "daemon/worker_process.h"

namespace sol::daemon {

using TaskKind = wire::Task::Kind;

// Child processes that run plugins, started as they are needed. A worker that crashes or hangs fails its own task only.
//
// None has two roles or serves two users. In a shared daemon, one that reads a client's bytes, or what a parser made of
// them, does one task: its answer then depends on those bytes alone, and others may rely on it.
class Workers {
 public:
  explicit Workers(const Config& config);

  // Where tasks of a kind wait for their turn. Parsing has its own, so that it never waits behind generating code.
  Turns& queueFor(TaskKind kind);

  // Both block until a worker has answered, so never call them on the event loop. The second is for a caller that has
  // its turn already.
  std::string run(const Ticket& ticket, TaskKind kind, const PluginFile* plugin, std::string_view payload);
  std::string runInTurn(const Ticket& ticket, TaskKind kind, const PluginFile* plugin, std::string_view payload);

  // Calls `body` for 0 to count - 1, on as many threads as there are workers, and throws the first failure.
  void forEach(size_t count, const std::function<void(size_t)>& body) const;

  // Ends the workers that have had nothing to do for a while.
  void dismissIdle();
  // And those of one user and plugin at once.
  void dismiss(cache::User user, const PluginFile* plugin);

 private:
  using Post = std::tuple<cache::User, wire::Setup::Role, uint64_t>;  // With the plugin's serial, or 0.
  using Staff = std::list<std::pair<Post, WorkerProcess>>;

  Staff hire(cache::User user, wire::Setup::Role role, const PluginFile* plugin);
  void keep(Staff& worker);

  const Config& config_;
  const PinnedFile program_;
  Turns reading_;
  Turns generating_;
  std::mutex mutex_;
  Staff idle_;  // The one that was used last comes first.
};

}  // namespace sol::daemon
