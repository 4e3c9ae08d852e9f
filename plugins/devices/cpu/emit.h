#pragma once

#include <string>

#include "ir/kernel/loop.h"

namespace llvm {
class Function;
class Module;
}  // namespace llvm

namespace sol::cpu {

// Adds `program` to `module` as a SolEntry.
llvm::Function* emitFunction(llvm::Module& module, const std::string& symbol, const ir::loop::Program& program);

}  // namespace sol::cpu
