// The gradient of weights that have too few filters in a group to fill a register tile, as depthwise ones do. Lanes run
// over the pixels, with a sum for each tap.
#include <utility>
#include "plugins/devices/cpu/lowering.h"
#include "plugins/devices/cpu/summation.h"
#include "plugins/devices/cpu/sweep.h"

namespace sol::cpu {
namespace {

constexpr int64_t kMostSums = 25;
constexpr int64_t kBlockSteps = 512;  // Of one running sum.

}  // namespace

Grid lowerWindowSums(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine) {
  const Node& node = kernel[anchor];
  const Shape& shape = node.type.shape;
  const int rank = node.type.rank();
  int cut = rank;
  while (cut > 2 && product(std::span(shape).subspan(cut - 1)).constant() <= kMostSums) --cut;
  const Axes together = ir::axesBetween(cut, rank);
  const auto taps = static_cast<int>(product(pick(shape, together)).constant());

  Shape pixels = kernel[node.operands[1]].type.shape;
  const Size filters = std::exchange(pixels[1], 1);
  if (node.attributes.end()[-2] != 1) pixels[0] = 1;
  const int lanes = machine.isa.lanes;
  const Sweep outside{shape, ir::axesBetween(0, cut), {}, 1};
  const Size tasks = outside.emit(b, machine, ceilDiv(product(pixels), lanes) * taps * 4, [&](Shape at, const Lanes&) {
    const Size filter = b.name(at[0] % filters, filters);
    const Size image = b.name(at[0] / filters);
    const Size channel = b.name(filter / (filters / node.attributes.back())) * shape[1] + at[1];
    const auto partial = [&](const Size& begin, const Size& count) {
      std::vector<Value> sums(taps);
      for (Value& sum : sums) sum = b.variable(splat(b.real(0), lanes));
      forEachVector(
          b, begin, begin + count, product(pixels), lanes, [&](const Size& pixel, const Size&, const Lanes& active) {
            Shape position = unflatten(pixel, pixels);
            position[0] = position[0] + image;
            position[1] = filter;
            const Value cotangent = active.fill(elementOf(b, kernel, node.operands[1], position, active), b.real(0));
            position[1] = channel;
            for (int tap = 0; tap < taps; ++tap) {
              place(at, shape, together, tap);
              const auto [source, live] = windowSource(b, kernel, node, position, {at.begin() + 2, at.end()}, active);
              const Value x = live.fill(elementOf(b, kernel, node.operands[0], source, live), b.real(0));
              b.assign(sums[tap], fma(x, cotangent, b.read(sums[tap])));
            }
          });
      for (Value& sum : sums) sum = b.read(sum);
      return sums;
    };
    const std::vector<Value> whole = sumInBlocks(b, taps, lanes, product(pixels), kBlockSteps * lanes, partial);
    for (int tap = 0; tap < taps; ++tap) {
      place(at, shape, together, tap);
      writeOutput(b, kernel, at, {}, horizontal(Op::Add, whole[tap]));
    }
  });
  return {tasks, 0};
}

}  // namespace sol::cpu
