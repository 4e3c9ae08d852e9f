#pragma once

#include "plugins/devices/cpu/requests.h"

namespace sol::ve {

// An ELF object, for the Vector Engine or, if it is `emulated`, for the host.
std::string compileObject(std::span<const cpu::Function> functions, bool emulated);

}  // namespace sol::ve
