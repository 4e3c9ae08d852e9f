// From a kernel to the programs of its launch.
#pragma once

#include "plugins/devices/common/schedule.h"

namespace sol::gpu {

// Some software devices end a thread's loops when they have together taken twice this many turns.
inline constexpr int64_t kMostTurns = 32768;

// As in code.h.
struct LibraryProduct {
  DType dtype;
  bool rounds;
  Shape extents;
  std::vector<std::pair<int, Shape>> operands;
  Size spare;
  int sums;
};

// One of the programs that a launch runs in turn.
struct Part {
  ir::loop::Program program;
  Limits needs;
  Shape groups;  // For each round.
  std::optional<LibraryProduct> product;
};

class Lowering {
 public:
  Lowering(const Kernel& kernel, const Machine& machine, const Schedule& schedule);

  // Adds a program, for the launches whose sizes make `chosen` 1 rather than 0.
  using Body = std::function<void(Workgroup&)>;
  void add(int threads, const Size& groups, const Body& body, const Shape& rounds = {1});
  // The same with one thread for each of `count` items, and spare threads to fill the last workgroup.
  void addThreads(const Size& count, const std::function<void(Builder&, const Size& item)>& body,
                  const Shape& rounds = {1});
  // The first way for the launches in which `count` is below `limit`, and the second for the others.
  void either(const Size& count, int64_t limit, const std::function<void()>& below, const std::function<void()>& above);

  // The launch's own memory, which passes results from one program to the next.
  Array scratch(DType dtype, const Size& elements);

  const Kernel& kernel;
  const Machine& machine;
  const Limits& limits;
  const Schedule schedule;
  const NodeId anchor;  // -1 if there is none.
  std::vector<Part> parts;
  Size scratchBytes;

 private:
  Size chosen_ = 1;
};

// An empty schedule is the heuristic one.
Lowering lowerKernel(const Kernel& kernel, const Machine& machine, std::string_view schedule);

// Writes the output. Each element's anchor is what `anchor` gives, if it is there.
void lowerMap(Lowering& out, const std::function<Value(Builder&, const Shape&)>& anchor = {});
// Reductions, softmax and normalisation.
void lowerRows(Lowering& out);
void lowerScan(Lowering& out);
void lowerSort(Lowering& out);
void lowerScatter(Lowering& out);
void lowerDepthwise(Lowering& out);
void lowerWinograd(Lowering& out);
void lowerAttention(Lowering& out);

// These two are passes over a finished program.
// Drops what nothing uses, and loads only the lanes of a vector that are used if those are few.
ir::loop::Program prune(ir::loop::Program program);
// Does float64 arithmetic with 64-bit integers.
ir::loop::Program withoutFloat64(const ir::loop::Program& program, const ir::loop::Habits& habits);

}  // namespace sol::gpu
