// Schedules as text, and the way from one to its loops.
#pragma once

#include "plugins/devices/cpu/lowering.h"

namespace sol::cpu {

inline constexpr int kScheduleVersion = 1;

std::string toText(const Schedule& schedule);
// Fails for a knob that is missing or out of range.
Schedule parseSchedule(std::string_view text);

// The dtype that a kernel keeps in scratch memory.
DType workingType(const Kernel& kernel);

// `schedule` is toText's, or empty for the heuristic one.
Grid lowerKernel(Builder& b, const Kernel& kernel, const Machine& machine, std::string_view schedule);

}  // namespace sol::cpu
