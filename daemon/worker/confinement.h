#pragma once

#include <string>

#include "daemon/worker/task.capnp.h"

namespace sol::worker {

// Memory, priority, and death with the daemon. It comes before the plugin is loaded.
void restrain(wire::Setup::Reader setup);

// From here on the process cannot write a file, read the store or a secret, open a socket, start a program or signal
// another process. Returns which of that the kernel would not enforce, for people; empty if it enforces all.
std::string confine(wire::Setup::Reader setup);

}  // namespace sol::worker
