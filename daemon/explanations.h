// One network in detail, for `solctl explain`, `solctl cache show` and `sol.explain`.
#pragma once

#include "daemon/kernels.h"

namespace sol::daemon {

// Those of the scope's one network whose hash starts with `prefix`. Fails if there is none, or several.
std::vector<cache::Entry> plansOf(const cache::Store& store, cache::Scope scope, std::string_view prefix);

// An Executable's notes. Every user of the plan reads them.
std::string planNotes(const std::vector<KernelOrder>& orders, const std::vector<BuiltKernel>& kernels);

// Both are JSON, about the scope's one network whose hash starts with `prefix`: its plans with their notes, and its
// plans' keys with its graph.
std::string explainNetwork(const cache::Store& store, cache::Scope scope, std::string_view prefix);
std::string showNetwork(Services& services, const Ticket& ticket, cache::Scope scope, std::string_view prefix);

std::string kernelSource(Services& services, cache::Scope scope, std::string_view symbol);

}  // namespace sol::daemon
