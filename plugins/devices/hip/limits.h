// What both halves know about AMD's generations. They go by their names read as hexadecimal numbers: gfx90a is 0x90a.
#pragma once

#include <algorithm>
#include <array>

#include "plugins/devices/gpu/format/target.h"

namespace sol::hip {

inline constexpr auto kGenerations = std::to_array({0x906, 0x908, 0x90a, 0x942, 0x950, 0x1030, 0x1031, 0x1032, 0x1100,
                                                    0x1101, 0x1102, 0x1103, 0x1150, 0x1151, 0x1200, 0x1201});

inline bool hasMfma(int generation) { return generation >= 0x90a && generation < 0x1000; }
inline bool hasWmma(int generation) { return generation >> 8 == 0x11; }

inline gpu::Limits limitsOf(int generation) {
  const int side = hasMfma(generation) || hasWmma(generation) ? 16 : 0;
  return {.threads = 1024,
          .sharedBytes = 64 << 10,
          .subgroup = generation < 0x1000 ? 64 : 32,
          .vector = 4,
          .float64 = 1,
          .mmaM = side,
          .mmaN = side,
          .mmaK = side,
          .mmaBFloat = std::min(side, 1),
          .mmaSingleK = hasMfma(generation) ? 4 : 0,
          .library = 1,
          .isa = generation};
}

}  // namespace sol::hip
