// The schedules worth trying for a kernel.
#pragma once

#include "plugins/devices/cpu/lowering.h"

namespace sol::cpu {

// These two are as in device.capnp.
enum class Reach : uint8_t { Likely, Neighbours, All };

struct SearchSpace {
  std::string problem;
  std::string family;
  std::vector<int64_t> extents;
  double cost = 0;
  std::vector<Schedule> candidates;  // Without the heuristic schedule. Empty for a kernel with no knobs.
};

SearchSpace searchSpace(const Kernel& kernel, const Machine& machine, std::span<const int64_t> sizes, Reach reach,
                        std::string_view around);

}  // namespace sol::cpu
