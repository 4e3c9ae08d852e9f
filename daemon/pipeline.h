// From a client's request to an executable.
#pragma once

#include "daemon/services.h"
#include "sdk/descriptor.h"
#include "sdk/schemas/protocol.capnp.h"

namespace sol::daemon {

// A DaemonMessage, and the file that goes with it.
struct Reply {
  std::string message;
  Descriptor attachment;
};

// Only reads the store, so it is quick: this is all that a warm start does.
std::optional<Reply> answerFromStore(Services& services, wire::CompileRequest::Reader request);

// Parses and compiles as needed, or waits for whoever already does. It may take minutes.
Reply answerByCompiling(Services& services, wire::CompileRequest::Reader request, const Listener& listener);

}  // namespace sol::daemon
