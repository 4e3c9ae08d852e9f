// From a kernel to the programs of its launch. A program is one function of the loop IR, which the driver dispatches as
// a grid of workgroups: what CUDA calls a kernel. One launch may run several, and each for several rounds.
#pragma once

#include "plugins/devices/gpu/lowering/schedule.h"

namespace sol::gpu {

// Some software devices, such as older lavapipe, end a thread's loops after twice this many iterations in all.
inline constexpr int64_t kMostTurns = 32768;

// KernelCode::Gemm of format/code.h, with symbolic sizes.
struct LibraryMatmul {
  DType dtype;
  bool rounds;
  Shape extents;
  std::vector<std::pair<int, Shape>> operands;
  Size spare;
  int sums;
  DType result;
  int bias;
};

// One of the programs that a launch runs in turn.
struct Part {
  Function program;
  Limits needs;
  Shape groups;  // The workgroups of each round.
  std::optional<LibraryMatmul> gemm;
};

// A kernel, with its schedule and the programs that have been written for it so far.
class Lowering : public ir::KernelSite<Machine> {
 public:
  Lowering(const KernelSite& site, const Schedule& schedule) : KernelSite(site), schedule(schedule) {}

  // Adds a program. Inside either(), it has no workgroups in the launches that take the other branch.
  using Body = std::function<void(Workgroup&)>;
  void add(int threads, const Size& groups, const Body& body, const Shape& rounds = {1});
  // The same with one thread for each of `count` items, and spare threads to fill the last workgroup.
  void addThreads(const Size& count, const std::function<void(Builder&, const Size& item)>& body,
                  const Shape& rounds = {1});
  // Lowers both algorithms. A launch runs the programs of `below` if `count` is below `limit`, and otherwise `above`'s.
  void either(const Size& count, int64_t limit, const std::function<void()>& below, const std::function<void()>& above);

  // The launch's own memory, which passes results from one program to the next.
  Array scratch(DType dtype, const Size& elements);

  const Limits& limits = machine.limits;
  const Schedule schedule;
  std::vector<Part> parts;
  Size scratchBytes;

 private:
  Size chosen_ = 1;
};

// This device, as ir/schedule/kernel_kind.h describes one.
struct KindTraits {
  using Machine = gpu::Machine;
  using Schedule = gpu::Schedule;
  using Lower = void(Lowering& out);
  static constexpr std::span<const ir::Knob<Schedule>> knobs = kKnobs;
};
using KernelKind = ir::KernelKind<KindTraits>;
using Site = KernelKind::Site;

Function prune(Function program);
// Does float64 arithmetic with 64-bit integers.
Function withoutFloat64(const Function& program, const ir::loop::Conventions& conventions);

}  // namespace sol::gpu
