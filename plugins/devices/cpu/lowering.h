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
};

// The knobs of the kernels that multiply matrices. None changes the order of a sum, so all give the same bits.
struct Schedule {
  int rows = 0;      // Of the register tile: weights, each broadcast.
  int vectors = 0;   // Of the register tile: pixels or tokens.
  int depth = 0;     // The most terms of each sum that are packed at a time.
  int blockKiB = 0;  // The most memory for packed columns.
  int share = 0;     // Threads divide the columns if each gets this many tiles' worth, and the rows if not.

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

// Elementwise chains, pools and depthwise convolutions.
Grid lowerMap(Builder& b, const Kernel& kernel, const Machine& machine);
// Reductions, softmax and normalisation.
Grid lowerRows(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine);
Grid lowerScan(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine);
Grid lowerSort(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine);
Grid lowerScatter(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine);
Grid lowerContraction(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine,
                      const Schedule& schedule);
Grid lowerWindowSums(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine);
Grid lowerAttentionGradient(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine,
                            const Schedule& schedule);
Grid lowerAttention(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine, const Schedule& schedule);

}  // namespace sol::cpu
