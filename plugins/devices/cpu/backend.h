#pragma once

#include "plugins/devices/cpu/requests.h"

namespace sol::cpu {

// An ELF object.
std::string compileObject(std::span<const Function> functions, const Isa& isa, bool pairsBFloat);

}  // namespace sol::cpu
