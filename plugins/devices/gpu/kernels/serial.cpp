// The kernels in which one element depends on those before it.
//
//   A scan has a team for each line. Each member sums a chunk, and then scans it from the sum of the chunks before.
//   A sort orders positions in scratch memory (sort.cpp), and then writes them out.
#include <algorithm>

#include "plugins/devices/gpu/kernels/map.h"
#include "plugins/devices/gpu/kernels/sort.h"

namespace sol::gpu {
namespace {

// The lines of a tensor that run along one axis.
struct Lines {
  Lines(const Kernel& kernel, const Node& node)
      : shape(kernel[node.operands[0]].type.shape), axis(axisOf(node)), others(memoryOrder(kernel, node.operands[0])) {
    std::erase(others, axis);
  }

  Size count() const { return product(pick(shape, others)); }
  const Size& length() const { return shape[axis]; }

  Shape at(const Size& line, const Size& position) const {
    Shape coordinates(shape.size());
    const Shape outer = unflatten(line, pick(shape, others));
    for (size_t i = 0; i < outer.size(); ++i) coordinates[others[i]] = outer[i];
    coordinates[axis] = position;
    return coordinates;
  }

  Shape shape;
  int axis;
  Axes others;
};

void lowerScan(Lowering& out) {
  const Node& node = out.node();
  const Lines lines(out.kernel, node);
  const Op op = combinerOf(node.op);
  const int threads = std::min(out.limits.threads, 64);
  const int size = typical(lines.count()) < 1024 ? powerOfTwoFor(typical(lines.length()) / 32, threads) : 1;
  const Teams teams{size, threads / size, true};
  out.add(threads, ceilDiv(lines.count(), teams.count), [&](Workgroup& group) {
    Builder& b = group.b;
    const Run line = runOf(b, teams.item(group), 1, lines.count());
    const Size member = teams.member(group);
    const Size piece = b.name(ceilDiv(lines.length(), size));
    const Value neutral = b.constant(b.working(), identityOf(op, b.working()));
    const Value total = b.variable(neutral);
    const auto walk = [&](bool writes) {
      b.loop(member * piece, b.name(min(member * piece + piece, lines.length())), 1, [&](const Size& position) {
        const Shape at = lines.at(line.positions[0], b.name(position, lines.length()));
        b.assign(total, compute(op, {b.read(total), elementOf(b, out.kernel, node.operands[0], at, {})}));
        if (writes) writeOutput(b, out.kernel, at, {}, b.read(total));
      });
    };
    if (size > 1) {
      const Array sums = group.shared(b.working(), threads);
      walk(false);
      store(b, sums, group.thread, {}, b.read(total));
      group.barrier();
      b.assign(total, neutral);
      b.loop(member, [&](const Size& earlier) {
        b.assign(total, compute(op, {b.read(total), load(b, sums, group.thread - member + earlier, {})}));
      });
    }
    when(b, line.inside[0], [&] { walk(true); });
  });
}

void lowerSort(Lowering& out) {
  const Lines lines(out.kernel, out.node());
  const Array order =
      addSort(out, lines.count(), lines.length(), [&](Builder& b, const Size& line, const Size& position) {
        return elementOf(b, out.kernel, out.node().operands[0], lines.at(line, position), {});
      });
  lowerMap(out, [&](Builder& b, const Shape& at) {
    const Size line = flatten(pick(at, lines.others), pick(lines.shape, lines.others));
    return cast(load(b, order, line * lines.length() + at[lines.axis], {}), DType::I64);
  });
}

}  // namespace

extern constexpr KernelKind kSort{[](const Site& site) { return site.node().op == Op::Argsort; }, lowerSort};

extern constexpr KernelKind kScan{[](const Site& site) { return site.node().family() == ir::Family::Serial; },
                                  lowerScan};

}  // namespace sol::gpu
