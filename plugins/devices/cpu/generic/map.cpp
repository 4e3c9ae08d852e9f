// Kernels in which each element of the output is worked out by itself: elementwise chains, pools, and the convolutions
// that no other kind suits. It walks the output in the order in which that lies in memory, a vector at a time, and
// tasks divide the walk. Nothing is reused, so there is no blocking.
#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {

namespace {

// Where the parts of a concatenation along `axis` end, if the output is one, or is made of one element by element.
Shape seamsAlong(const Kernel& kernel, int axis) {
  std::set<NodeId> open{kernel.outputs().front().node};
  while (!open.empty()) {
    const Node& node = kernel[open.extract(std::prev(open.end())).value()];
    if (node.family() == ir::Family::Elementwise) open.insert(node.operands.begin(), node.operands.end());
    if (node.op != Op::Concat || axisOf(node) != axis) continue;
    Shape seams{0};
    for (const NodeId part : node.operands) seams.push_back(seams.back() + kernel[part].type.shape[axis]);
    return seams;
  }
  return {};
}

// Each part gets a loop of its own, in which the others need not be looked at.
Size inParts(Builder& b, const Kernel& kernel, const Machine& machine, const Shape& seams) {
  const ir::Port& output = kernel.outputs().front();
  const int axis = output.order.back();
  const Sweep rows{kernel[output.node].type.shape, {output.order.begin(), output.order.end() - 1}, {}, 1};
  return rows.emit(b, machine, ceilDiv(seams.back(), machine.isa.lanes) * 8, [&](Shape at, const Lanes&) {
    for (size_t i = 1; i < seams.size(); ++i) {
      const Size count = seams[i] - seams[i - 1];
      forEachVector(b, 0, count, count, machine.isa.lanes, [&](const Size& index, const Size&, const Lanes& lanes) {
        at[axis] = seams[i - 1] + index;
        writeOutput(b, kernel, at, lanes);
      });
    }
  });
}

Grid lowerMap(Builder& b, const Site& site, const Schedule& /*schedule*/) {
  const Kernel& kernel = site.kernel;
  const Machine& machine = site.machine;
  const ir::Port& output = kernel.outputs().front();
  const Shape& shape = kernel[output.node].type.shape;
  const auto writer = [&](Builder& builder) {
    return [&](const Shape& coordinates, const Lanes& lanes) { writeOutput(builder, kernel, coordinates, lanes); };
  };

  if (const Shape seams = shape.size() < 2 ? Shape() : seamsAlong(kernel, output.order.back()); seams.size() > 2) {
    const bool wide = seams.back().isConstant() && seams.back().constant() >= std::ssize(seams) * machine.isa.lanes / 2;
    if (wide) return {inParts(b, kernel, machine, seams), 0};
  }

  // Vectors run over the innermost dimensions: as many of them as keep the reads regular.
  Sweep best{shape, output.order, {}, 1};
  double lowest = 0;
  int weight = 1;
  for (auto cut = output.order.begin(); cut != output.order.end() && product(shape) != 1; ++cut) {
    const Sweep sweep{shape, {output.order.begin(), cut}, {cut, output.order.end()}, machine.isa.lanes};
    const int cost = ir::loop::probe([&](Builder& trial) { sweep.sample(trial, writer(trial)); }).total();
    if (best.lanes == 1 || cost * sweep.waste() < lowest) {
      best = sweep;
      lowest = cost * sweep.waste();
      weight = cost + operationsIn(kernel);
    }
  }
  return {best.emit(b, machine, weight, writer(b)), 0};
}

}  // namespace

extern constexpr KernelKind kMap{[](const Site&) { return true; }, lowerMap};

}  // namespace sol::cpu
