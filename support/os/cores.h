#pragma once

#include <filesystem>

namespace sol {

// The processors that this process may keep busy: those of its affinity mask, or its cgroup's quota if less.
unsigned usableCores();

// Looks up a symbol in the OpenMP runtime that this process has loaded. Null if there is none.
void* openMpSymbol(const char* name);

// The lowest CPU quota of a process's cgroup and its ancestors, rounded up to whole processors. 0 if there is none.
// `membership` is its /proc/PID/cgroup file, and `root` is where cgroups are mounted.
unsigned cgroupQuota(const std::filesystem::path& membership, const std::filesystem::path& root);

// The CPU time that the whole machine has used since boot, including time stolen by a hypervisor.
double machineBusySeconds();

}  // namespace sol
