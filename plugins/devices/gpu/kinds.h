// From a kernel to the programs of its launch, and to the schedules that the tuner tries.
#pragma once

#include "plugins/devices/gpu/lowering/lowering.h"

namespace sol::gpu {

// An empty schedule is the heuristic one.
Lowering lowerKernel(const Kernel& kernel, const Machine& machine, std::string_view schedule);

// A Schedules message. Each candidate is within the device's limits.
std::string schedulesFor(wire::SchedulesRequest::Reader request, const Machine& machine);

}  // namespace sol::gpu
