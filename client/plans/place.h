// Finds the device that a user has named.
#pragma once

#include "client/connection/daemon.h"
#include "support/os/channel.h"

namespace sol::client {

struct LocalDevice {
  std::string model;
  std::string architecture;
  std::string unavailable;  // Why it cannot run.
  std::string uuid;
};

// A runtime's devices, as this process sees them. Nothing if no runtime of that name lists devices.
std::optional<std::vector<LocalDevice>> localDevices(const std::string& runtime);

// OMP_NUM_THREADS, or else one for each core.
unsigned defaultThreads();

// `device` is a name, or a target that need not be present. `via` is a command that leads to another machine. With
// `threads` at 0, a CPU gets defaultThreads().
Place findPlace(const std::string& device, unsigned index, unsigned threads, const std::string& via,
                const Waiting& waiting = {});

}  // namespace sol::client
