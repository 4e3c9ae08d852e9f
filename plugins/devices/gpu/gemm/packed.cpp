// The tiled GEMM with a packed B. A first program copies B to scratch memory, in panels that are each as wide as a
// workgroup's tile: [batch, panel, K, width]. The GEMM of tiles.cpp then reads it as whole vectors, whatever its
// layout, its padding or its dtype was.
#include "plugins/devices/gpu/gemm/contraction.h"

namespace sol::gpu {

void lowerPacked(Lowering& out, const Contraction& contraction) {
  // Larger launches read the operand where it is.
  constexpr int64_t kMostElements = 1 << 26;
  const Schedule& s = out.schedule;
  const int runs = s.across * s.vectors;
  const int panelWidth = runs * s.width;
  const Size& columns = contraction.b.extent;
  const Shape units{contraction.batches, ceilDiv(columns, panelWidth), contraction.k(), runs};
  const auto withPacking = [&] {
    Array packed = out.scratch(contraction.dtype, contraction.scratchTaken + ir::product(units) * s.width);
    out.addThreads(ir::product(units), [&](Builder& b, const Size& unit) {
      const Shape at = place(b, unit, units);
      Values values;
      for (const Size& column : runOf(b, at[1] * runs + at[3], s.width, columns).positions)
        values.push_back(contraction.b.read(b, at[0], column, unflatten(at[2], contraction.axesOfK), {}));
      store(b, packed, contraction.scratchTaken + unit * s.width, {s.width}, join(values));
    });
    packed.steady = true;
    Contraction rest = contraction;
    rest.b = {units[1] * panelWidth, false,
              [&](Builder& b, const Size& batch, const Size& column, const Shape& step, const Lanes&) {
                const Size row =
                    (batch * units[1] + column / panelWidth) * units[2] + flatten(step, contraction.axesOfK);
                return load(b, packed, contraction.scratchTaken + row * panelWidth + column % panelWidth, {});
              }};
    rest.writtenColumns = columns;
    lowerTiles(out, rest);
  };
  out.either(ir::product(units) * s.width, kMostElements, withPacking, [&] { lowerTiles(out, contraction); });
}

}  // namespace sol::gpu
