// Gets a runner going at the other end of a command.
#pragma once

#include <memory>

#include "client/remote/command.h"

namespace sol::client {

struct Launched {
  std::unique_ptr<RemoteCommand> command;  // The runner has greeted.
  std::string system;
};

// A command that names sol-runner starts it itself, and qemu gets this installation's. Any other is given `sh` to run,
// through which the runner goes into a temporary folder there, for as long as it runs.
Launched launchRunner(const std::string& via, const std::string& runtime, const Waiting& waiting);

}  // namespace sol::client
