// What both halves know about NVIDIA's generations.
#pragma once

#include "plugins/devices/gpu/format/target.h"

namespace sol::cuda {

inline constexpr int kOldestCapability = 75;

// `capability` is 86 for a compute capability of 8.6. The shared memory is what a kernel gets without opting in to
// more.
inline gpu::Limits limitsOf(int capability) {
  const int ampere = capability >= 80 ? 1 : 0;
  return {.threads = 1024,
          .sharedBytes = 48 << 10,
          .subgroup = 32,
          .vector = 4,
          .float64 = 1,
          .mmaM = 16,
          .mmaN = 8,
          .mmaK = 16,
          .mmaBFloat = ampere,
          .mmaSingleK = 8 * ampere,
          .mmaRounds = ampere,
          .copies = ampere,
          .library = 1,
          .isa = capability};
}

}  // namespace sol::cuda
