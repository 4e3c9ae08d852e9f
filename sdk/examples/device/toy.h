// An example device plugin, for a processor that has only a C compiler. Its kernels are plain loops on one thread.
#pragma once

#include "ir/kernel/loop.h"
#include "ir/plan.h"

namespace toy {

sol::ir::loop::Program loopsOf(const sol::ir::Kernel& kernel);

// void symbol(void* const* buffers, const int64_t* sizes)
std::string functionOf(const std::string& symbol, const sol::ir::loop::Program& program);

}  // namespace toy
