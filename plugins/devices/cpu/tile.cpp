#include "plugins/devices/cpu/tile.h"

namespace sol::cpu {
namespace {

constexpr int kUnroll = 4;

}  // namespace

void Tile::emit(Builder& b) const {
  std::vector<Value> sums;
  const auto forEachSum = [&](const std::function<void(Value sum, const Size& offset)>& body) {
    for (int i = 0; i < rows * vectors; ++i) body(sums[i], result + i / vectors * width + i % vectors * lanes);
  };
  for (int i = 0; i < rows * vectors; ++i) sums.push_back(b.variable(splat(b.real(0), lanes)));
  if (resume) {
    b.branch(*resume,
             [&] { forEachSum([&](Value sum, const Size& offset) { b.assign(sum, loadScratch(b, offset, lanes)); }); });
  }

  const auto multiply = [&](const Size& step) {
    forEachTap(b, taps, [&](const Shape& tap) {
      const Size line = panel + (step * product(taps) + flatten(tap, taps)) * width;
      std::vector<Value> columns;
      columns.reserve(vectors);
      for (int v = 0; v < vectors; ++v) columns.push_back(loadScratch(b, line + v * lanes, lanes));
      for (int row = 0; row < rows; ++row) {
        const Value factor = scalar(row, step, tap);
        for (int v = 0; v < vectors; ++v) {
          const Value sum = sums[row * vectors + v];
          b.assign(sum, fma(factor, columns[v], b.read(sum)));
        }
      }
    });
  };
  const int unroll = product(taps) == 1 ? kUnroll : 1;
  const Size unrolled = steps / unroll * unroll;
  b.loop(0, unrolled, unroll, [&](const Size& step) {
    if (prefetch) prefetch(step);
    for (int i = 0; i < unroll; ++i) multiply(step + i);
  });
  b.loop(unrolled, steps, 1, multiply);

  forEachSum([&](Value sum, const Size& offset) { storeScratch(b, offset, b.read(sum)); });
}

Shape tileRows(Builder& b, const Size& first, int count, const Size& extent) {
  Shape rows;
  for (int i = 0; i < count; ++i) {
    rows.push_back(extent % count == 0 ? first + i : b.name(min(first + i, extent - 1), extent));
  }
  return rows;
}

}  // namespace sol::cpu
