#include "plugins/devices/cpu/tile.h"

namespace sol::cpu {
namespace {

constexpr int kMostSumsToUnroll = 12;

}  // namespace

std::vector<Value> Tile::sums(Builder& b) const {
  std::vector<Value> sums;
  const auto forEachSum = [&](const std::function<void(Value sum, const Size& offset)>& body) {
    for (int i = 0; i < rows * vectors; ++i) body(sums[i], result + i / vectors * width + i % vectors * lanes);
  };
  for (int i = 0; i < rows * vectors; ++i) sums.push_back(b.variable(splat(b.real(0), lanes)));
  if (resume) {
    b.branch(*resume,
             [&] { forEachSum([&](Value sum, const Size& offset) { b.assign(sum, loadScratch(b, offset, lanes)); }); });
  }

  const auto multiply = [&](const Size& step, const Shape& tap) {
    const Size line = panel + (step * product(taps) + flatten(tap, taps)) * width;
    std::vector<Value> columns;
    columns.reserve(vectors);
    for (int v = 0; v < vectors; ++v)
      columns.push_back(vector ? vector(v, step, tap) : loadScratch(b, line + v * lanes, lanes));
    for (int row = 0; row < rows; ++row) {
      const Value factor = scalar(row, step, tap);
      for (int v = 0; v < vectors; ++v) {
        const Value sum = sums[row * vectors + v];
        b.assign(sum, multiplyAdd(factor, columns[v], b.read(sum)));
      }
    }
  };
  const std::function<void(const Size&, Shape)> taken = [&](const Size& step, Shape tap) {
    if (tap.size() == taps.size()) return multiply(step, tap);
    tap.emplace_back();
    b.loop(taps[tap.size() - 1], [&](const Size& position) {
      tap.back() = position;
      taken(step, tap);
    });
  };
  const int together = stepsAtOnce(taps);
  // A small tile's step is so short that counting it holds the processor back. A large one goes a step at a time:
  // unrolled, LLVM may load the neighbours for several at once, and spill the sums.
  if (rows * vectors <= kMostSumsToUnroll && together > 1 && steps % together == 0) {
    b.loop(0, steps, together, [&](const Size& first) {
      if (prefetch) prefetch(first);
      for (int i = 0; i < together; ++i) multiply(first + i, Shape(taps.size()));
    });
  } else if (!prefetch) {
    b.loop(steps, [&](const Size& step) { taken(step, {}); });
  } else {
    b.loop(0, steps, together, [&](const Size& first) {
      prefetch(first);
      const Size end = steps % together == 0 ? first + together : b.name(min(first + together, steps));
      b.loop(first, end, 1, [&](const Size& step) { taken(b.name(step, steps), {}); });
    });
  }

  for (Value& sum : sums) sum = b.read(sum);
  return sums;
}

void Tile::store(Builder& b, const std::vector<Value>& sums) const {
  for (int i = 0; i < rows * vectors; ++i) storeScratch(b, result + i / vectors * width + i % vectors * lanes, sums[i]);
}

Shape tileRows(Builder& b, const Size& first, int count, const Size& extent) {
  Shape rows;
  for (int i = 0; i < count; ++i) {
    rows.push_back(extent % count == 0 ? first + i : b.name(min(first + i, extent - 1), extent));
  }
  return rows;
}

}  // namespace sol::cpu
