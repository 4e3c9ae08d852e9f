// The kernels in which one element depends on those before it. Tasks divide the lines that are independent.
//
//   A scan walks each line in order, with vector lanes across lines where they lie side by side.
//   A sort is a stable merge sort of each line, in scratch memory.
//   A scatter copies its base, and then applies the updates in their order.
#include <algorithm>
#include <bit>

#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {
namespace {

// A stable merge sort of one row, between two halves of the scratch memory. An entry is a key and its first position.
// Only the first `wanted` entries of a run can matter, so no more are merged.
class RowSort {
 public:
  RowSort(Builder& b, Size length, Size wanted) : b_(b), length_(std::move(length)), wanted_(std::move(wanted)) {}

  Size scratch() const { return length_ * 4; }

  void put(const Size& entry, Value key, Value position) const {
    storeScratch(b_, entry * 2, key);
    storeScratch(b_, entry * 2 + 1, position);
  }
  Value position(const Size& entry) const { return loadScratch(b_, entry * 2 + 1, 1); }

  // Returns where the sorted entries start.
  Size run() const {
    const Value side = b_.variable(b_.lower(0));
    b_.loop(std::bit_width(static_cast<uint64_t>(length_.isConstant() ? length_.constant() : kMaxElements)),
            [&](const Size& pass) {
              const Size width = named(compute(Op::ShiftLeft, {b_.lower(1), b_.lower(pass)}));
              b_.ifLess(width, length_, [&] {
                const Size from = named(b_.read(side));
                b_.loop(b_.name(ceilDiv(length_, width * 2)),
                        [&](const Size& pair) { merge(from, b_.name(pair * width * 2), width); });
                b_.assign(side, b_.lower(length_ - from));
              });
            });
    return named(b_.read(side));
  }

 private:
  Size named(Value value) const { return b_.name(value, Size::symbol(-1)); }
  Value key(const Size& entry) const { return loadScratch(b_, entry * 2, 1); }

  void merge(const Size& from, const Size& begin, const Size& width) const {
    const Size middle = b_.name(min(begin + width, length_));
    const Size end = b_.name(min(begin + width * 2, length_));
    const Value left = b_.variable(b_.lower(begin));
    b_.loop(b_.name(min(end - begin, wanted_)), [&](const Size& done) {
      const Size i = named(b_.read(left));
      const Size j = b_.name(middle + done - (i - begin));
      const Value rightWins = less(key(from + min(j, length_ - 1)), key(from + min(i, length_ - 1)));
      const Value takesRight = b_.less(j, end) & (b_.less(middle - 1, i) | rightWins);
      const Size taken = from + named(select(takesRight, b_.lower(j), b_.lower(i)));
      put(length_ - from + begin + done, key(taken), position(taken));
      b_.assign(left, select(takesRight, b_.lower(i), b_.lower(i + 1)));
    });
  }

  Builder& b_;
  Size length_;
  Size wanted_;
};

Grid lowerScan(Builder& b, const Site& site, const Schedule& /*schedule*/) {
  const Kernel& kernel = site.kernel;
  const Node& node = site.node();
  const Shape& shape = node.type.shape;
  const Axes& order = kernel.outputs().front().order;
  const auto along = std::ranges::find(order, axisOf(node));
  Sweep across{shape, {order.begin(), along}, {along + 1, order.end()}, site.machine.isa.lanes};
  if (product(pick(shape, across.inner)) == 1) across.lanes = 1;
  const Op combiner = combinerOf(node.op);
  const Size tasks = across.emit(b, site.machine, shape[*along] * 4, [&](Shape at, const Lanes& lanes) {
    const Value total = b.variable(splat(b.constant(b.working(), identityOf(combiner, b.working())), lanes.count));
    b.loop(shape[*along], [&](const Size& position) {
      at[*along] = position;
      b.assign(total, compute(combiner, {b.read(total), elementOf(b, kernel, node.operands[0], at, lanes)}));
      writeOutput(b, kernel, at, lanes, b.read(total));
    });
  });
  return {tasks, 0};
}

Grid lowerSort(Builder& b, const Site& site, const Schedule& /*schedule*/) {
  const Kernel& kernel = site.kernel;
  const Node& node = site.node();
  const auto axis = axisOf(node);
  const ir::Type& keys = kernel[node.operands[0]].type;
  Sweep rows{keys.shape, kernel.outputs().front().order, {}, 1};
  std::erase(rows.outer, axis);
  const Size wanted = min(node.type.shape[axis], keys.shape[axis]);
  const RowSort sort(b, keys.shape[axis], wanted);
  const Size tasks = rows.emit(b, site.machine, keys.shape[axis] * 64, [&](Shape at, const Lanes&) {
    b.loop(keys.shape[axis], [&](const Size& position) {
      at[axis] = position;
      const Value key = cast(elementOf(b, kernel, node.operands[0], at, {}), DType::I64);
      sort.put(position, keys.dtype == DType::U64 ? key + b.integer(DType::I64, INT64_MIN) : key, b.lower(position));
    });
    const Size sorted = sort.run();
    b.loop(wanted, [&](const Size& place) {
      at[axis] = place;
      writeOutput(b, kernel, at, {}, sort.position(sorted + place));
    });
  });
  return {tasks, sort.scratch()};
}

// Each task owns a band of the output, so updates to the same element apply in their order, with no atomics.
Grid lowerScatter(Builder& b, const Site& site, const Schedule& /*schedule*/) {
  const Kernel& kernel = site.kernel;
  const Machine& machine = site.machine;
  const Node& node = site.node();
  const Shape& shape = node.type.shape;
  const Machine alone{machine.isa, 1};
  const Axes& order = kernel.outputs().front().order;
  Sweep copy{shape, {order.begin(), order.end() - 1}, {order.back()}, machine.isa.lanes};

  const ir::Type& updates = kernel[node.operands[1]].type;
  const int last = updates.rank() - 1;
  const auto staysAlong = [&](int axis, int own) {
    return updates.shape[own] == shape[axis] && ir::loop::countsAlong(kernel, node.operands[axis + 2], own);
  };
  Sweep walk{updates.shape, ir::axesBetween(0, updates.rank()), {}, 1};
  // Updates are vectorized only if each keeps its coordinate in the last dimension, so that no two lanes collide.
  if (last >= 0 && staysAlong(node.type.rank() - 1, last))
    walk = {updates.shape, ir::axesBetween(0, last), {last}, machine.isa.lanes};

  const auto outermost = std::ranges::find_if(copy.outer, [&](int axis) { return shape[axis] != 1; });
  const int axis = outermost == copy.outer.end() ? -1 : *outermost;
  const auto follower = std::ranges::find_if(walk.outer, [&](int own) { return axis >= 0 && staysAlong(axis, own); });
  const int followed = follower == walk.outer.end() ? -1 : *follower;
  std::erase(copy.outer, axis);
  std::erase(walk.outer, followed);
  const auto update = [&](const Size& position, const std::optional<ir::loop::Band>& band) {
    b.ifLess(0, product(shape), [&] {
      walk.emit(b, alone, 1, [&](Shape at, const Lanes& lanes) {
        if (followed >= 0) at[followed] = position;
        applyUpdate(b, kernel, node, at, lanes, band);
      });
    });
  };

  const Size extent = axis < 0 ? 1 : shape[axis];
  const Size tasks = max(
      min(threadsFor(machine, product(shape) / machine.isa.lanes + product(updates.shape) / walk.lanes), extent), 1);
  const Size task = taskIndex(b, tasks);
  const ir::loop::Band band{axis, boundary(b, task, tasks, extent), boundary(b, task + 1, tasks, extent)};
  b.loop(band.begin, band.end, 1, [&](const Size& counter) {
    const Size position = b.name(counter, extent);
    copy.emit(b, alone, 1, [&](Shape at, const Lanes& lanes) {
      if (axis >= 0) at[axis] = position;
      writeOutput(b, kernel, at, lanes, elementOf(b, kernel, node.operands[0], at, lanes));
    });
    if (followed >= 0) update(position, std::nullopt);
  });
  if (followed < 0) update(0, tasks == 1 ? std::nullopt : std::optional(band));
  return {tasks, 0};
}

}  // namespace

extern constexpr KernelKind kSort{[](const Site& site) { return site.node().op == Op::Argsort; }, lowerSort};

extern constexpr KernelKind kScan{[](const Site& site) { return site.node().family() == ir::Family::Serial; },
                                  lowerScan};

extern constexpr KernelKind kScatter{[](const Site& site) { return site.node().family() == ir::Family::Scatter; },
                                     lowerScatter};

}  // namespace sol::cpu
