#pragma once

#include "daemon/services.h"
#include "sdk/schemas/protocol.capnp.h"

namespace sol::daemon {

struct Status {
  std::string socket;
  std::string store;
  size_t connections;
  size_t jobs;
};

// JSON, as `solctl --json` prints it.
std::string report(wire::ClientMessage::Topic topic, const Services& services, const Status& status);

}  // namespace sol::daemon
