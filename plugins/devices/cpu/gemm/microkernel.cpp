#include "plugins/devices/cpu/gemm/microkernel.h"

namespace sol::cpu {
namespace {

constexpr int kMostSumsToUnroll = 12;

}  // namespace

std::vector<Value> Microkernel::accumulators(Builder& b) const {
  std::vector<Value> accumulators(static_cast<size_t>(rows) * vectors);
  for (Value& sum : accumulators) sum = b.variable(splat(b.real(0), lanes));
  if (resume) {
    b.branch(*resume, [&] {
      for (int i = 0; i < rows * vectors; ++i) b.assign(accumulators[i], loadScratch(b, slotOf(i), lanes));
    });
  }

  std::vector<Value> biases(words.isBiased ? vectors : 0);
  for (Value& bias : biases) bias = b.variable(splat(b.real(0), lanes));
  const auto multiplyPart = [&](const Size& step, const Shape& tap) {
    const Size line = panel + (step * product(taps) + flatten(tap, taps)) * width;
    std::vector<Value> columns;
    columns.reserve(vectors);
    for (int v = 0; v < vectors; ++v)
      columns.push_back(vector ? vector(v, step, tap) : loadScratch(b, line + v * lanes, lanes));
    for (int row = 0; row < rows; ++row) {
      const Value factor = scalar(row, step, tap);
      for (int v = 0; v < vectors; ++v) {
        const Value sum = accumulators[row * vectors + v];
        b.assign(sum, words.multiplyAdd(factor, columns[v], b.read(sum)));
      }
    }
    for (size_t v = 0; v < biases.size(); ++v)
      b.assign(biases[v], words.multiplyAdd(b.real(0), columns[v], b.read(biases[v])));
  };
  const auto multiply = [&](const Size& step, const Shape& tap) {
    for (int part = 0; part < words.parts; ++part) multiplyPart(step * words.parts + part, tap);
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
  // A small tile's loop is unrolled, because the loop's overhead would slow its short steps. A large tile's is not:
  // LLVM might then load the operands of several steps at once, and spill the accumulators.
  if (rows * vectors * words.parts <= kMostSumsToUnroll && together > 1 && steps % together == 0) {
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

  for (Value& sum : accumulators) sum = b.read(sum);
  for (size_t i = 0; i < accumulators.size() && words.isBiased; ++i)
    accumulators[i] = accumulators[i] - b.read(biases[i % vectors]);
  return accumulators;
}

void Microkernel::store(Builder& b, const std::vector<Value>& accumulators) const {
  for (int i = 0; i < rows * vectors; ++i) storeScratch(b, slotOf(i), accumulators[i]);
}

Shape tileRows(Builder& b, const Size& first, int count, const Size& extent) {
  Shape rows;
  for (int i = 0; i < count; ++i) {
    rows.push_back(extent % count == 0 ? first + i : b.name(min(first + i, extent - 1), extent));
  }
  return rows;
}

}  // namespace sol::cpu
