// What `solctl explain` and `sol.explain` show.
#pragma once

#include "daemon/kernels.h"
#include "sdk/schemas/protocol.capnp.h"

namespace sol::daemon {

// Why the store had no plan under `key`. Remembers the request, for the next miss.
std::string explainMiss(cache::Store& store, const cache::Key& key, std::string_view name,
                        wire::CompileOptions::Reader options);

// An Executable's notes.
std::string planNotes(const std::string& miss, const std::vector<KernelOrder>& orders,
                      const std::vector<BuiltKernel>& kernels);

// JSON: the plans of the one network whose hash starts with `prefix`, with their notes.
std::string explainNetwork(const cache::Store& store, std::string_view prefix);

std::string kernelSource(const cache::Store& store, std::string_view symbol);

}  // namespace sol::daemon
