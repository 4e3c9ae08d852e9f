// Finds out before any call whether the plugin will refuse a program, by translating it with stand-ins for its inputs.
#pragma once

#include "client/program/program.h"

namespace sol::program {

// Fails if the plugin refuses a node for a reason that no call could avoid. It may miss one that follows another
// refusal, a list or an input of unknown rank, or that is in only one branch of an `if`.
void requireTranslatable(const Program& program);

}  // namespace sol::program
