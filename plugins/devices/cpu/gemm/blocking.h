// The knobs of all kernels that have a microkernel: its tile, the cache blocks, and the division among threads.
#pragma once

#include <cmath>

#include "plugins/devices/cpu/lowering/lowering.h"

namespace sol::cpu {

inline constexpr std::array kBlockingKnobs{&Schedule::rows, &Schedule::vectors, &Schedule::depth, &Schedule::blockKiB,
                                           &Schedule::share};

// The microkernel's tiles as rows and vectors, the most promising first.
using Tiles = std::vector<std::pair<int, int>>;

// For channels-first kernels. Each leaves registers for one line of the packed operand and a scalar.
Tiles channelsFirstTiles(const Isa& isa);
Schedule channelsFirstBlocking(const Isa& isa);

inline double roundedUp(double count, double unit) { return std::ceil(count / unit) * unit; }

// The schedules of one kernel that are worth trying.
struct BlockingSpace {
  std::vector<Schedule> around(const Schedule& centre, ir::Reach reach) const;

  std::function<Tiles(const Schedule&)> tiles;
  // M and K at the sizes that are tuned for. Both are 0 for a kernel that has no knob but its tile.
  int64_t m = 0;
  int64_t k = 0;
  int lanesOfShare = 0;  // If `share` counts tiles, the lanes of a vector.
  int threads = 1;
  std::optional<Schedule> otherAlgorithm;
  std::vector<int> valuesOf(int Schedule::* field, const Schedule& usual) const;
};

}  // namespace sol::cpu
