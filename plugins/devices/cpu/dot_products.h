#pragma once

#include <llvm/IR/IRBuilder.h>

#include "ir/loop/loop.h"
#include "plugins/devices/cpu/lowering/isa.h"

namespace sol::cpu {

// The instructions for ir::loop::Code::Dot. Kernels ask for bfloat16 and for bytes only where an extension has those.
llvm::Value* dotProduct(llvm::IRBuilder<>& b, const Isa& isa, ir::loop::Factors factors, llvm::Value* x, llvm::Value* y,
                        llvm::Value* sum);

}  // namespace sol::cpu
