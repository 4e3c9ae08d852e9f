// Trials on a device that only the client can reach. The daemon runs nobody's command, so the client runs them.
#pragma once

#include <condition_variable>
#include <map>

#include "daemon/flights.h"
#include "daemon/workers.h"
#include "sdk/schemas/protocol.capnp.h"

namespace sol::daemon {

class RemoteTrials {
 public:
  // As Workers::run, for a MEASURE or a RACE. `client` must reach the ticket's own client, and nobody else.
  std::string run(const Ticket& ticket, TaskKind kind, std::string_view payload, const Listener& client);
  // Fails unless one of that user's jobs is waiting for it.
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
