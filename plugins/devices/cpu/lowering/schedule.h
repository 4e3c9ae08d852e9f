// What the CPU's kernels know of their target, and their knobs.
#pragma once

#include "ir/schedule/knobs.h"
#include "plugins/devices/cpu/lowering/isa.h"

namespace sol::cpu {

// Changes when stored schedules lose their meaning. A new knob whose 0 keeps the existing behaviour does not change it.
inline constexpr int kScheduleVersion = 1;

struct Machine {
  const Isa& isa;
  int threads;
  bool mayTransform = false;  // Whether a convolution may be computed by Winograd's method.
  bool pairsBFloat = false;   // Multiply pairs of bfloat16. An Isa without the extension emulates it, for tests.
  const ByteExtension* bytes = nullptr;
  // Whether the kernel is a stage of a chain. Its bits must then not depend on the size of the band that it computes.
  bool inBands = false;
};

// A value of `share` that no M reaches, so that threads divide N.
inline constexpr int kNever = 1 << 20;

// A value of `winograd` that leaves the method to each launch, which takes Winograd's if its batch is large enough.
inline constexpr int kWinogradByBatch = 2;

// The knobs of the kernels that have a microkernel. Only `winograd` changes a result's bits.
struct Schedule {
  int rows = 0;      // The scalars that the microkernel broadcasts at each step. For depthwise, the tile's height.
  int vectors = 0;   // The vectors that the microkernel loads at each step. For depthwise, the tile's width.
  int depth = 0;     // The most terms of K in one cache block.
  int blockKiB = 0;  // The most memory for a cache block of M.
  // Threads divide M if each gets this much of it, and N if not. In channels-first, it counts tiles.
  int share = 0;
  int winograd = 0;

  friend auto operator<=>(const Schedule&, const Schedule&) = default;
};

inline constexpr auto kKnobs = std::to_array<ir::Knob<Schedule>>({{"rows", &Schedule::rows, 16},
                                                                  {"vectors", &Schedule::vectors, 16},
                                                                  {"depth", &Schedule::depth, 1 << 16},
                                                                  {"block", &Schedule::blockKiB, 1 << 14},
                                                                  {"share", &Schedule::share, kNever},
                                                                  {"winograd", &Schedule::winograd, kWinogradByBatch}});

}  // namespace sol::cpu
