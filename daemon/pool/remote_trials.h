// Trials on a device that only the client can reach. The client runs them, since the daemon runs no user's command.
#pragma once

#include <condition_variable>
#include <map>

#include "daemon/pool/workers.h"
#include "daemon/scheduling/single_flight.h"
#include "sdk/schemas/protocol.capnp.h"

namespace sol::daemon {

class RemoteTrials {
 public:
  // As Workers::run, for a MEASURE or a BENCHMARK_PLANS. `client` must reach the request's own client, and nobody else.
  std::string run(const RequestContext& context, TaskKind kind, std::string_view payload, const Listener& client);
  // Delivers a client's answer. Fails unless one of that user's jobs is waiting for it.
  void take(cache::User user, wire::Timed::Reader answer);

 private:
  struct Answer {
    bool arrived = false;
    std::string measurement;
    std::string failure;
  };

  std::mutex mutex_;
  std::condition_variable arrival_;
  std::map<std::pair<cache::User, std::string>, Answer> awaited_;
};

}  // namespace sol::daemon
