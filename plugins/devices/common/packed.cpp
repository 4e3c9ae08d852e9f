// A first program copies the columns' operand into strips, each as wide as a workgroup's tile. All the tiles of a strip
// then read it as whole vectors, whatever its layout, its padding or its dtype was.
#include "plugins/devices/common/product.h"

namespace sol::gpu {

void lowerPacked(Lowering& out, const Product& product) {
  // Larger launches read the operand where it is.
  constexpr int64_t kMostElements = 1 << 26;
  const Schedule& s = out.schedule;
  const int runs = s.across * s.vectors;
  const int strip = runs * s.width;
  const Size& columns = product.columns.extent;
  const Shape units{product.batches, ceilDiv(columns, strip), product.depth(), runs};
  const auto packed = [&] {
    Array strips = out.scratch(product.dtype, product.scratchTaken + ir::product(units) * s.width);
    out.addThreads(ir::product(units), [&](Builder& b, const Size& unit) {
      const Shape at = place(b, unit, units);
      Values values;
      for (const Size& column : runOf(b, at[1] * runs + at[3], s.width, columns).positions)
        values.push_back(product.columns.read(b, at[0], column, unflatten(at[2], product.depths), {}));
      store(b, strips, product.scratchTaken + unit * s.width, {s.width}, join(values));
    });
    strips.steady = true;
    Product rest = product;
    rest.columns = {units[1] * strip, false,
                    [&](Builder& b, const Size& batch, const Size& column, const Shape& step, const Lanes&) {
                      const Size row = (batch * units[1] + column / strip) * units[2] + flatten(step, product.depths);
                      return load(b, strips, product.scratchTaken + row * strip + column % strip, {});
                    }};
    rest.writtenColumns = columns;
    lowerTiles(out, rest);
  };
  out.either(ir::product(units) * s.width, kMostElements, packed, [&] { lowerTiles(out, product); });
}

}  // namespace sol::gpu
