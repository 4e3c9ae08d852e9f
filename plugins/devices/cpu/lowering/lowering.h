// From a kernel to the loops of one task.
#pragma once

#include "ir/loop/elements.h"
#include "ir/schedule/kernel_kind.h"
#include "plugins/devices/cpu/lowering/schedule.h"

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

// Emits both algorithms. A launch runs `below` if `count` is below `limit`, and otherwise `above`.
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

// This device, as ir/schedule/kernel_kind.h describes one.
struct KindTraits {
  using Machine = cpu::Machine;
  using Schedule = cpu::Schedule;
  using Lower = Grid(Builder& b, const ir::KernelSite<Machine>& site, const Schedule& schedule);
  static constexpr std::span<const ir::Knob<Schedule>> knobs = kKnobs;
};
using KernelKind = ir::KernelKind<KindTraits>;
using Site = KernelKind::Site;

}  // namespace sol::cpu
