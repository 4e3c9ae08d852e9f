// From a kernel to the loops of one task.
#pragma once

#include "ir/kernel/elements.h"
#include "plugins/devices/cpu/isa.h"

namespace sol::cpu {

using ir::Axes;
using ir::Kernel;
using ir::Node;
using ir::NodeId;
using ir::Op;
using ir::Shape;
using ir::Size;
using ir::loop::Builder;
using ir::loop::compute;
using ir::loop::Lanes;
using ir::loop::Value;

struct Machine {
  const Isa& isa;
  int threads;
  bool mayTransform = false;  // Whether a convolution may be computed from other products than its definition's.
  bool pairsBFloat = false;   // An Isa without that extension then takes the pairs apart again, which is for tests.
};

// The knobs of the kernels that have register tiles. Only `winograd` changes a result's bits.
struct Schedule {
  int rows = 0;      // Of the register tile: numbers that are broadcast. For a depthwise convolution, its height,
  int vectors = 0;   // and its width.
  int depth = 0;     // The most terms of each sum in one pass.
  int blockKiB = 0;  // The most memory for a block of pixels or tokens.
  // Threads divide the pixels if each gets this many, and the features if not. With lanes over pixels, it counts tiles.
  int share = 0;
  int winograd = 0;

  friend auto operator<=>(const Schedule&, const Schedule&) = default;
};

// How a launch is run: independent tasks, each with memory of its own.
struct Grid {
  Size tasks;
  Size scratchFloats;  // Elements of the working dtype.
};

// The threads that `work` vector operations are worth waking.
inline Size threadsFor(const Machine& machine, const Size& work) {
  constexpr int64_t kWorkPerThread = 8192;
  return max(min(work / kWorkPerThread, machine.threads), 1);
}

// This task's number.
inline Size taskIndex(Builder& b, const Size& tasks) {
  return tasks == 1 ? Size(0) : b.name(b.pure({ir::loop::Code::Task}), tasks);
}

// Where part number `part` of `parts` nearly equal parts of `total` starts.
inline Size boundary(Builder& b, const Size& part, const Size& parts, const Size& total) {
  return parts == 1 ? part * total : b.name(part * b.name(total) / b.name(parts));
}

// With every symbol at 1, which for most networks is a batch of one.
inline int64_t smallest(const Size& size) {
  return size.substitute([](const Size::Atom&) { return Size(1); }).constant();
}

// The first way if `count` is below `limit`, and else the second.
inline Grid eitherOf(Builder& b, const Size& count, int64_t limit, const std::function<Grid()>& below,
                     const std::function<Grid()>& above) {
  const Size isAbove = min(count / limit, 1);
  Grid grid;
  const auto add = [&](const Grid& own, const Size& chosen) {
    grid = {grid.tasks + own.tasks * chosen, max(grid.scratchFloats, own.scratchFloats)};
  };
  b.ifLess(count, limit, [&] { add(below(), 1 - isAbove); }, [&] { add(above(), isAbove); });
  return grid;
}

// Elementwise chains, pools, and the convolutions that no other loops suit.
Grid lowerMap(Builder& b, const Kernel& kernel, const Machine& machine);
// Reductions, softmax and normalisation.
Grid lowerRows(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine);
Grid lowerScan(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine);
Grid lowerSort(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine);
Grid lowerScatter(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine);
Grid lowerContraction(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine,
                      const Schedule& schedule);
Grid lowerFeatureLanes(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine,
                       const Schedule& schedule);
Grid lowerWinograd(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine, const Schedule& schedule);
Grid lowerDepthwise(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine, const Schedule& schedule);
Grid lowerWindowSums(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine);
Grid lowerAttentionGradient(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine,
                            const Schedule& schedule);
Grid lowerAttention(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine, const Schedule& schedule);

}  // namespace sol::cpu
