// What the programs of all schedules are built from.
#pragma once

#include "ir/kernel/elements.h"
#include "plugins/devices/common/target.h"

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
using ir::loop::Lanes;
using ir::loop::Value;

using Values = std::vector<Value>;

// Nothing stands for true.
using Condition = std::optional<Value>;
Condition below(Builder& b, const Size& position, const Size& extent);
Condition both(const Condition& a, const Condition& b);
void when(Builder& b, const Condition& condition, const std::function<void()>& body);

// The coordinates of `position`, each as an index of its own.
Shape place(Builder& b, const Size& position, const Shape& extents);

// Consecutive positions that one thread works on. Those past the end repeat earlier ones, so they can be read.
struct Run {
  Shape positions;
  std::vector<Condition> inside;
};
// Number `index` of the runs of `width`. It may lie past the end altogether.
Run runOf(Builder& b, const Size& index, int width, const Size& extent);

// A result, and where it goes.
struct Cell {
  Shape at;
  std::optional<Value> anchor;
  Condition inside;
};
using Destination = std::function<std::pair<ir::loop::Address, Value>(const Cell&)>;
// With one store if the cells lie side by side.
void storeCells(Builder& b, const std::vector<Cell>& cells, const Destination& destination);
// Through the kernel's epilogue. For an image they are whole texels.
void writeCells(Builder& b, const Kernel& kernel, const std::vector<Cell>& cells);

Values lanesOf(Value vector);
Value loadVector(Builder& b, const Array& array, const Size& offset, int lanes);

// A program under construction, as one thread sees it.
class Workgroup {
 public:
  Workgroup(Builder& b, const Limits& limits, int threads, const Size& groups);

  Array shared(DType dtype, int64_t length) const { return {b.addShared(dtype, length), dtype, length}; }
  // Every thread must get here.
  void barrier() const { b.effect({Code::Barrier}); }
  // Each thread gets the values of its team combined. That has `size` members, whose numbers are `stride` apart. Both
  // are powers of two, and every thread must get here.
  Values combine(Op op, Values values, int size, int stride);
  // Among all threads of the launch.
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
  bool adjacent;  // A team's members are neighbours, and otherwise the teams' first members are.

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
  // Both together, for a scalar.
  Value fold(Workgroup& group, Op op, DType dtype, const Size& begin, const Size& end, const Step& add) const {
    return combine(group, op, {accumulate(group, op, dtype, 1, begin, end, add)}).front();
  }
};

}  // namespace sol::gpu
