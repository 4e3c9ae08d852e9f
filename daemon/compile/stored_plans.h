// Queries on the plans in the store.
#pragma once

#include "daemon/tuning/build_services.h"

namespace sol::daemon {

// The plans of the scope's network whose hash starts with `prefix`. Fails unless exactly one network matches.
std::vector<cache::Entry> plansOf(const cache::Store& store, cache::Scope scope, std::string_view prefix);

// Whether a stored plan's recipe says that tuning has more to do for it.
bool isUnfinished(std::string_view recipe);

// Explains why the store has no plan under `key`, by comparing it with the nearest plan that the user owns.
std::string explainMiss(BuildServices& services, const RequestContext& context, const cache::Key& key,
                        std::string_view name, wire::Checked::Reader network);

}  // namespace sol::daemon
