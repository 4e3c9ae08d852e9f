#include "plugins/devices/cpu/sweep.h"

namespace sol::cpu {

Grid lowerMap(Builder& b, const Kernel& kernel, const Machine& machine) {
  const ir::Port& output = kernel.outputs().front();
  const Shape& shape = kernel[output.node].type.shape;
  const auto writer = [&](Builder& builder) {
    return [&](const Shape& coordinates, const Lanes& lanes) { writeOutput(builder, kernel, coordinates, lanes); };
  };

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
      weight = cost + kernel.size();
    }
  }
  return {best.emit(b, machine, weight, writer(b)), 0};
}

}  // namespace sol::cpu
