// The kernels in which one element depends on those before it. Tasks divide the lines that are independent.
//
//   A scan walks each line in order, with vector lanes across lines where they lie side by side.
//   A scatter copies its base, unless it works in place, and then applies the updates in their order.
#include <algorithm>

#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {
namespace {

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
  const auto staysAlong = [&](int axis, int own) {
    return updates.shape[own] == shape[axis] && ir::loop::countsAlong(kernel, node.operands[axis + 2], own);
  };
  Sweep walk{updates.shape, ir::axesBetween(0, updates.rank()), {}, 1};
  // Updates are vectorized only along a dimension in which each keeps its coordinate, so that no two lanes collide.
  // That is the output's innermost if it can be, as the channels of a resized image are, and else the last.
  for (const int axis : {node.type.rank() - 1, kernel.outputs().front().order.back()}) {
    const int own = axis + updates.rank() - node.type.rank();
    if (own < 0 || shape[axis] == 1 || !staysAlong(axis, own)) continue;
    walk = {updates.shape, ir::axesBetween(0, updates.rank()), {own}, machine.isa.lanes};
    std::erase(walk.outer, own);
  }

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
  const bool inPlace = ir::loop::scattersInPlace(kernel, node);
  const Size copied = inPlace ? 0 : product(shape) / machine.isa.lanes;
  const Size tasks = max(min(threadsFor(machine, copied + product(updates.shape) / walk.lanes), extent), 1);
  const Size task = taskIndex(b, tasks);
  const ir::loop::Band band{axis, boundary(b, task, tasks, extent), boundary(b, task + 1, tasks, extent)};
  b.loop(band.begin, band.end, 1, [&](const Size& counter) {
    const Size position = b.name(counter, extent);
    const auto copyBase = [&](Shape at, const Lanes& lanes) {
      if (axis >= 0) at[axis] = position;
      writeOutput(b, kernel, at, lanes, elementOf(b, kernel, node.operands[0], at, lanes));
    };
    if (!inPlace) copy.emit(b, alone, 1, copyBase);
    if (followed >= 0) update(position, std::nullopt);
  });
  if (followed < 0) update(0, tasks == 1 ? std::nullopt : std::optional(band));
  return {tasks, 0};
}

}  // namespace

extern constexpr KernelKind kScan{[](const Site& site) { return site.node().family() == ir::Family::Serial; },
                                  lowerScan};

extern constexpr KernelKind kScatter{[](const Site& site) { return site.node().family() == ir::Family::Scatter; },
                                     lowerScatter};

}  // namespace sol::cpu
