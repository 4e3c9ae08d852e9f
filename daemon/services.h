#pragma once

#include "cache/store.h"
#include "daemon/flights.h"
#include "daemon/plugins.h"

namespace sol::daemon {

// What requests share. All of it is safe on any thread, and most of it blocks.
struct Services {
  Services(const std::filesystem::path& folder, int workers) : store(folder), parsers(workers), compilers(workers) {}

  cache::Store store;
  // Apart, so that a process that has read a client's bytes never generates code.
  Workers parsers;
  Workers compilers;
  Plugins plugins{parsers, compilers};
  Flights flights;
};

}  // namespace sol::daemon
