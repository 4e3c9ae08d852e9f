// Which loops a kernel gets, and the schedule that it starts with.
#pragma once

#include "plugins/devices/cpu/lowering.h"

namespace sol::cpu {

// A share that no number of pixels reaches.
inline constexpr int kNever = 1 << 20;

// Those from Contraction on have a schedule.
enum class Loops : uint8_t {
  Map,
  Rows,
  Scan,
  Sort,
  Scatter,
  WindowSums,
  Contraction,
  FeatureLanes,
  Depthwise,
  Attention
};

Loops loopsFor(const Kernel& kernel, NodeId anchor, const Machine& machine);
bool allowsWinograd(const Kernel& kernel, NodeId anchor, const Machine& machine);

Schedule heuristic(const Kernel& kernel, NodeId anchor, const Machine& machine);
// For lanes over features, with the algorithm given.
Schedule heuristicWith(const Kernel& kernel, NodeId anchor, const Machine& machine, bool winograd);

// Register tiles as rows and vectors, the most promising first.
using Tiles = std::vector<std::pair<int, int>>;
Tiles tilesFor(const Kernel& kernel, NodeId anchor, const Machine& machine, bool winograd);

}  // namespace sol::cpu
