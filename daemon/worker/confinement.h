#pragma once

#include <string>

#include "daemon/worker/task.capnp.h"

namespace sol::worker {

// Sets the worker's resource limits and priority, and makes it die with the daemon. Call it before loading the plugin.
void restrain(wire::Setup::Reader setup);

// Sandboxes the process: it can no longer write a file, read the store or a secret, connect a socket, start a program
// or signal another process. Returns a description of what the kernel would not enforce; empty if it enforces all.
std::string confine(wire::Setup::Reader setup);

}  // namespace sol::worker
