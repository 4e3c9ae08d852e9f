// Which loops a kernel gets, and the schedules worth trying for them.
#pragma once

#include "plugins/devices/cpu/lowering.h"

namespace sol::cpu {

inline constexpr int kScheduleVersion = 1;

std::string toText(const Schedule& schedule);

// The dtype that a kernel keeps in scratch memory.
DType workingType(const Kernel& kernel);

// `schedule` is toText's, or empty for the heuristic one.
Grid lowerKernel(Builder& b, const Kernel& kernel, const Machine& machine, std::string_view schedule);

struct SearchSpace {
  std::string problem;
  double cost = 0;
  std::vector<Schedule> candidates;  // Without the heuristic schedule. Empty for a kernel with no knobs.
};
SearchSpace searchSpace(const Kernel& kernel, const Machine& machine, std::span<const int64_t> sizes);

}  // namespace sol::cpu
