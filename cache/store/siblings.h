// The private stores in one cache folder, of which each host and build has its own: sol-<host>-<build>.
#pragma once

#include "cache/store/store.h"

namespace sol::cache {

// Whether the first tuning record should replace the second.
using Supersedes = std::function<bool(std::string_view arrival, std::string_view known)>;

// If the store in `folder` is new, imports its siblings' tuning records, whatever their host. Also deletes this host's
// stores that have been unused for thirty days, each once `store` has all of its records on disk.
void tendSiblings(Store& store, const std::filesystem::path& folder, const Supersedes& supersedes);

}  // namespace sol::cache
