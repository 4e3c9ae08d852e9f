// What both halves know about NVIDIA's generations.
#pragma once

#include "plugins/devices/common/target.h"

namespace sol::cuda {

inline constexpr int kOldestCapability = 75;

// For a compute capability of 8.6, 86. Shared memory is what a kernel may have without asking for more.
inline gpu::Limits limitsOf(int capability) {
  const int ampere = capability >= 80 ? 1 : 0;
  return {.threads = 1024,
          .sharedBytes = 48 << 10,
          .subgroup = 32,
          .vector = 4,
          .float64 = 1,
          .matrixRows = 16,
          .matrixColumns = 8,
          .matrixDepth = 16,
          .matrixBFloat = ampere,
          .matrixSingleDepth = 8 * ampere,
          .matrixRounds = ampere,
          .copies = ampere,
          .library = 1,
          .isa = capability};
}

}  // namespace sol::cuda
