// The private stores in one cache folder, of which each host and build has its own: sol-<host>-<build>.
#pragma once

#include "cache/store.h"

namespace sol::cache {

// Whether the first tuning record is to take the place of the second.
using Supersedes = std::function<bool(std::string_view arrival, std::string_view known)>;

// A new store, in `folder`, takes over the tuning records of its neighbours, whatever their host. This host's stores
// that have been unused for thirty days are deleted, each once `store` has all of its records on disk.
void tendSiblings(Store& store, const std::filesystem::path& folder, const Supersedes& supersedes);

}  // namespace sol::cache
