#pragma once

#include "daemon/services.h"

namespace sol::daemon {

// Why the store has no plan under `key`: the nearest of those that the user holds, and how the two differ.
std::string explainMiss(Services& services, const Ticket& ticket, const cache::Key& key, std::string_view name,
                        wire::Checked::Reader network);

}  // namespace sol::daemon
