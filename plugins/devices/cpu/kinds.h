// From a request to a kernel's code, for the plugins that use the CPU's kernels.
#pragma once

#include "plugins/devices/cpu/lowering/lowering.h"

namespace sol::cpu {

// Fills in what these kinds of kernels can take.
void describeKernels(wire::Description::Builder out);

const KernelKind& kindOf(const Site& site);

// A Schedules message.
std::string schedulesFor(wire::SchedulesRequest::Reader request, const Machine& machine);

// A SolEntry, as runtime/host/batch.h describes it.
struct Entry {
  std::string symbol;
  ir::loop::Function program;
};

// A KernelObject message. `compile` makes an object of the kernel's three functions, as runtime/host/batch.h lists
// them. The one that runs a task comes first.
std::string objectFor(wire::KernelRequest::Reader request, const Machine& machine,
                      const std::function<std::string(std::span<const Entry>)>& compile);

}  // namespace sol::cpu
