// The schedules that the tuner tries.
#pragma once

#include "plugins/devices/common/schedule.h"
#include "sdk/schemas/device.capnp.h"

namespace sol::gpu {

// Each rival is within the device's limits.
void writeSearchSpace(wire::Schedules::Builder out, const Kernel& kernel, const Machine& machine,
                      wire::SchedulesRequest::Reader request);

}  // namespace sol::gpu
