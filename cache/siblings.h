#pragma once

#include "cache/store.h"

namespace sol::cache {

// Takes over the tuning records of the folders beside `folder` whose names start with `prefix`, if the store is new,
// and deletes those that no daemon has opened for thirty days.
void tendSiblings(Store& store, const std::filesystem::path& folder, std::string_view prefix);

}  // namespace sol::cache
