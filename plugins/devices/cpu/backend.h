#pragma once

#include <span>
#include <string>
#include <vector>

#include "ir/kernel/loop.h"
#include "plugins/devices/cpu/isa.h"

namespace sol::cpu {

struct Function {
  std::string symbol;
  ir::loop::Program program;
};

// An ELF object.
std::string compileObject(std::span<const Function> functions, const Isa& isa);

}  // namespace sol::cpu
