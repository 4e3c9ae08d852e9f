#pragma once

#include "daemon/compile/compile_services.h"
#include "sdk/schemas/protocol.capnp.h"

namespace sol::daemon {

// Whether a report has to go through the store's entries.
bool takesLong(wire::ClientMessage::Topic topic);

// JSON, as `solctl --json` prints it. It names no network from outside the scope.
std::string report(wire::ClientMessage::Topic topic, CompileServices& services, cache::Scope scope, size_t connections);

}  // namespace sol::daemon
