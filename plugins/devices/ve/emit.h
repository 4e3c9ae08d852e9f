#pragma once

#include "plugins/devices/cpu/kinds.h"

namespace sol::ve {

// An ELF object, for the Vector Engine or, if it is `emulated`, for the host.
std::string compileObject(std::span<const cpu::Entry> functions, bool emulated);

}  // namespace sol::ve
