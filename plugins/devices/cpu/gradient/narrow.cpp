// The gradient of a convolution's weights from channels-first operands, where a group has too few filters to fill the
// microkernel, as in a depthwise one: dW[filter][channel][tap] is the sum over the pixels of dY[filter][pixel] *
// X[channel][pixel + tap]. Tasks divide the filters and channels. Vector lanes run along the pixels, with an
// accumulator in a register for each tap.
#include <utility>
#include "plugins/devices/cpu/gemm/contraction.h"
#include "plugins/devices/cpu/lowering/summation.h"
#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {
namespace {

constexpr int64_t kMostSums = 25;
constexpr int64_t kBlockSteps = 512;  // The vectors in one partial sum. See summation.h.

Grid lowerNarrowGradient(Builder& b, const Site& site, const Schedule& /*schedule*/) {
  const Kernel& kernel = site.kernel;
  const Node& node = site.node();
  const Shape& shape = node.type.shape;
  const int rank = node.type.rank();
  int cut = rank;
  while (cut > 2 && product(std::span(shape).subspan(cut - 1)).constant() <= kMostSums) --cut;
  const Axes together = ir::axesBetween(cut, rank);
  const auto taps = static_cast<int>(product(pick(shape, together)).constant());

  Shape pixels = kernel[node.operands[1]].type.shape;
  const Size filters = std::exchange(pixels[1], 1);
  if (ir::ConvView{node}.parts() != 1) pixels[0] = 1;
  const int lanes = site.machine.isa.lanes;
  const Sweep outside{shape, ir::axesBetween(0, cut), {}, 1};
  const Size weight = ceilDiv(product(pixels), lanes) * taps * 4;
  const Size tasks = outside.emit(b, site.machine, weight, [&](Shape at, const Lanes&) {
    const Size filter = b.name(at[0] % filters, filters);
    const Size image = b.name(at[0] / filters);
    const Size channel = b.name(filter / (filters / ir::ConvView{node}.groups())) * shape[1] + at[1];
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

bool matches(const Site& site) { return site.node().op == Op::ConvGradient && Contraction(site).hasFewFilters(); }

}  // namespace

extern constexpr KernelKind kNarrowGradient{matches, lowerNarrowGradient};

}  // namespace sol::cpu
