#pragma once

#include "plugins/devices/llvm/simt.h"

namespace sol::cuda {

codegen::Vendor vendorFor(const gpu::Request& request);

// The CUDA Toolkit's version. Empty without one.
std::string toolkitVersion();
// A cubin. Empty without a toolkit that knows this compute capability.
std::string assemble(const std::string& ptx, int capability);

}  // namespace sol::cuda
