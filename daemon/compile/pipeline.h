// From a client's request to an executable.
#pragma once

#include "daemon/compile/compile_services.h"
#include "daemon/messages/reply.h"

namespace sol::daemon {

// Only reads the store, so it is quick: this is all that a warm start does.
std::optional<Reply> answerFromStore(CompileServices& services, const RequestContext& context,
                                     wire::CompileRequest::Reader request);

// Parses and compiles as needed, or waits for another request that is already doing so. It may take minutes.
Reply answerByCompiling(CompileServices& services, const RequestContext& context, wire::CompileRequest::Reader request,
                        const Listener& listener);

}  // namespace sol::daemon
