#pragma once

#include <sol/plugin.h>

namespace sol::cpu {

// The best of several short runs of loops that do nothing else. It takes about a second.
SolCeilings measureCeilings(int threads);

}  // namespace sol::cpu
