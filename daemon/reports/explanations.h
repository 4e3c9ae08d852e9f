// One network in detail, for `solctl explain`, `solctl cache show` and `sol.explain`.
#pragma once

#include "daemon/compile/compile_services.h"

namespace sol::daemon {

// JSON reports on the scope's one network whose hash starts with `prefix`. explainNetwork lists its plans with their
// notes. showNetwork lists its plans' keys and its graph.
std::string explainNetwork(const cache::Store& store, cache::Scope scope, std::string_view prefix);
std::string showNetwork(CompileServices& services, const RequestContext& context, cache::Scope scope,
                        std::string_view prefix);

std::string kernelSource(CompileServices& services, cache::Scope scope, std::string_view symbol);

}  // namespace sol::daemon
