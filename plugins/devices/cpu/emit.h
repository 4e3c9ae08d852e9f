#pragma once

#include "plugins/devices/cpu/kinds.h"

namespace sol::cpu {

// Compiles the functions into one ELF object.
std::string compileObject(std::span<const Entry> functions, const Machine& target);

}  // namespace sol::cpu
