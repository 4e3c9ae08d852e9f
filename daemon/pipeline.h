// From a client's request to an executable.
#pragma once

#include "daemon/reply.h"
#include "daemon/services.h"

namespace sol::daemon {

// Only reads the store, so it is quick: this is all that a warm start does.
std::optional<Reply> answerFromStore(Services& services, const Ticket& ticket, wire::CompileRequest::Reader request);

// Parses and compiles as needed, or waits for whoever already does. It may take minutes.
Reply answerByCompiling(Services& services, const Ticket& ticket, wire::CompileRequest::Reader request,
                        const Listener& listener);

}  // namespace sol::daemon
