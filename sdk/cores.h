#pragma once

#include <filesystem>

namespace sol {

// The processors that this process may keep busy: those of its affinity mask, or its control group's quota if less.
unsigned usableCores();

// From the OpenMP runtime that this process has loaded. Null if there is none.
void* openMpSymbol(const char* name);

// The lowest quota of a process's control group and those above it, in whole processors and rounded up. 0 if it has
// none. `membership` is its /proc/PID/cgroup, and `root` where the groups are mounted.
unsigned cgroupQuota(const std::filesystem::path& membership, const std::filesystem::path& root);

// The processor time that all of the machine has used since it started, or that its host has taken from it.
double machineBusySeconds();

}  // namespace sol
