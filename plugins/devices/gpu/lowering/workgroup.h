// Building blocks of all GPU kernels: bounds checks, stores, and reductions across the threads of a workgroup.
#pragma once

#include "ir/loop/elements.h"
#include "plugins/devices/gpu/format/target.h"

namespace sol::gpu {

using ir::Axes;
using ir::Kernel;
using ir::Node;
using ir::NodeId;
using ir::Op;
using ir::Shape;
using ir::Size;
using ir::loop::Array;
using ir::loop::Builder;
using ir::loop::Code;
using ir::loop::compute;
using ir::loop::Function;
using ir::loop::Instruction;
using ir::loop::Lanes;
using ir::loop::Value;

using Values = std::vector<Value>;

// A run-time condition. An empty one always holds.
using Condition = std::optional<Value>;
Condition below(Builder& b, const Size& position, const Size& extent);
Condition both(const Condition& a, const Condition& b);
void when(Builder& b, const Condition& condition, const std::function<void()>& body);

// The coordinates of `position`, each as an index of its own.
Shape place(Builder& b, const Size& position, const Shape& extents);

// Consecutive positions that one thread works on. Those past the end are clamped, so they are safe to read, and
// `inside` tells which are real.
struct Run {
  Shape positions;
  std::vector<Condition> inside;
};
// Number `index` of the runs of `width`. It may lie past the end altogether.
Run runOf(Builder& b, const Size& index, int width, const Size& extent);

// One element of the output: its coordinates, the anchor's value there, and whether it is in bounds.
struct Cell {
  Shape at;
  std::optional<Value> anchor;
  Condition inside;
};
// What is stored for one cell, in each of some arrays.
using Stores = std::vector<std::pair<ir::loop::Address, Value>>;
using Destination = std::function<Stores(const Cell&)>;
// Stores the cells, as vectors if they are contiguous and aligned.
void storeCells(Builder& b, const std::vector<Cell>& cells, const Destination& destination);
// Applies the kernel's epilogue to the cells, and stores them. For a texture they must be whole texels.
void writeCells(Builder& b, const Kernel& kernel, const std::vector<Cell>& cells);
// The same for some of the outputs, none of them a texture, with `given` in place of the cells' anchors if it is set.
void writeCells(Builder& b, const Kernel& kernel, const std::vector<int>& outputs, const std::vector<Cell>& cells,
                const ir::loop::Given& given);

Values lanesOf(Value vector);
Value loadVector(Builder& b, const Array& array, const Size& offset, int lanes);

// A program under construction, as one thread sees it.
class Workgroup {
 public:
  Workgroup(Builder& b, const Limits& limits, int threads, const Size& groups);

  Array shared(DType dtype, int64_t length) const { return {b.addShared(dtype, length), dtype, length}; }
  // Every thread must get here.
  void barrier() const { b.effect({Code::Barrier}); }
  // An all-reduce within each team, by shuffles and then through shared memory. A team has `size` threads, whose
  // numbers are `stride` apart. Both are powers of two, and every thread of the workgroup must get here.
  Values combine(Op op, Values values, int size, int stride);
  // The thread's number among those of all workgroups.
  Size global() const { return number * threads + thread; }

  Builder& b;
  const Limits& limits;
  const int threads;
  const Size thread;
  const Size number;

 private:
  std::map<std::pair<DType, size_t>, Array> exchanges_;
};

// A workgroup as `count` teams, each of which works on one item together.
struct Teams {
  int size;
  int count;
  bool adjacent;  // Whether a team's members are consecutive threads. Otherwise they are `count` apart.

  int threads() const { return size * count; }
  Size member(const Workgroup& group) const;
  Size item(const Workgroup& group) const;

  // Divides the runs from `begin` to `end` among the members.
  void visit(const Workgroup& group, const Size& begin, const Size& end,
             const std::function<void(const Size& run)>& body) const;
  // One member's total of its runs, with `lanes` lanes. `add` gives the next total from a run and the total so far.
  using Step = std::function<Value(const Size& run, Value total)>;
  Value accumulate(const Workgroup& group, Op op, DType dtype, int lanes, const Size& begin, const Size& end,
                   const Step& add) const;
  Values combine(Workgroup& group, Op op, Values values) const {
    return group.combine(op, std::move(values), size, adjacent ? 1 : count);
  }
  // accumulate() and then combine(), for a scalar.
  Value fold(Workgroup& group, Op op, DType dtype, const Size& begin, const Size& end, const Step& add) const {
    return combine(group, op, {accumulate(group, op, dtype, 1, begin, end, add)}).front();
  }
};

}  // namespace sol::gpu
