#pragma once

#include "ir/passes/passes.h"
#include "sdk/schemas/device.capnp.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/schemas/protocol.capnp.h"

namespace sol::ir {

DeviceTraits readTraits(wire::Description::Reader description, wire::Device::Reader device = {});

LoweringOptions readOptions(wire::CompileOptions::Reader options);

// All but the kernels, which a device compiles into the executable's image.
void writePlan(wire::Plan::Builder out, const Plan& plan);

}  // namespace sol::ir
