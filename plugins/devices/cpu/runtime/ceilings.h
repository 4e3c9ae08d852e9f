#pragma once

#include <sol/plugin.h>

namespace sol::cpu {

// Measures the roofline: peak arithmetic, and the bandwidths of memory and cache. It takes about a second.
SolCeilings measureCeilings(int threads);

}  // namespace sol::cpu
