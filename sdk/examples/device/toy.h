// An example device plugin, for a processor that has only a C compiler. Its kernels are plain loops on one thread.
#pragma once

#include "ir/loop/loop.h"
#include "ir/plan/plan.h"

namespace toy {

sol::ir::loop::Function loopsOf(const sol::ir::Kernel& kernel);

// Prints the C function `void symbol(void* const* buffers, const int64_t* sizes)`.
std::string functionOf(const std::string& symbol, const sol::ir::loop::Function& program);

}  // namespace toy
