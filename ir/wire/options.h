// What steers the passes, from the messages that carry it.
#pragma once

#include "ir/passes/passes.h"
#include "sdk/schemas/device.capnp.h"
#include "sdk/schemas/protocol.capnp.h"

namespace sol::ir {

DeviceTraits readTraits(wire::Description::Reader description, wire::Device::Reader device = {});

LoweringOptions readOptions(wire::CompileOptions::Reader options);

}  // namespace sol::ir
