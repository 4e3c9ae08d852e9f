// What the compiler halves of the plugins that use these loops do alike.
#pragma once

#include "plugins/devices/cpu/lowering.h"
#include "sdk/schemas/device.capnp.h"

namespace sol::cpu {

// A SolEntry, as kit/batch.h describes it.
struct Function {
  std::string symbol;
  ir::loop::Program program;
};

// A Schedules message.
std::string schedulesFor(wire::SchedulesRequest::Reader request, const Machine& machine);

// The one that runs a task comes first.
std::vector<Function> functionsOf(const Kernel& kernel, const Machine& machine, wire::KernelRequest::Reader request);

}  // namespace sol::cpu
