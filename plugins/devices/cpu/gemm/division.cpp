#include "plugins/devices/cpu/gemm/division.h"

#include <algorithm>
#include <utility>

namespace sol::cpu {

namespace {

// As panelPartsFor(), for any sizes. Variable pixels get the choice for the nearest of some typical counts below them.
Size panelPartsOf(const Workload& w, const Size& threads) {
  if (!threads.isConstant() || !w.panels.isConstant())
    return max(min(threads / max(min(w.pixels / w.share, threads), 1), w.panels), 1);
  const int64_t plenty = w.share * threads.constant();
  const auto at = [&](int64_t pixels) {
    return panelPartsFor(pixels, w.panels.constant(), threads.constant(), w.granule, w.share);
  };
  int64_t pixels = std::max<int64_t>(smallest(w.pixels), 1);
  int64_t last = at(pixels);
  Size parts = last;
  while (pixels < plenty && !w.pixels.isConstant()) {
    pixels = std::min(2 * pixels, plenty);
    const int64_t before = std::exchange(last, at(pixels));
    parts = parts + min(w.pixels / pixels, 1) * (last - before);
  }
  return parts;
}

}  // namespace

Size tasksOfBatch(const Size& threads, const Size& batches) {
  if (!threads.isConstant() || !batches.isConstant() || batches == 0) return ceilDiv(threads, max(batches, 1));
  for (int64_t each = std::max<int64_t>((threads / batches).constant(), 1);; ++each) {
    const Size tasks = batches * each;
    if (8 * tasks.constant() >= 7 * (ceilDiv(tasks, threads) * threads).constant()) return each;
  }
}

// It minimizes the time of the busiest thread.
int64_t panelPartsFor(int64_t pixels, int64_t panels, int64_t threads, int granule, int64_t share) {
  const auto most = [](int64_t total, int64_t parts) { return (total + parts - 1) / parts; };
  const auto time = [&](int64_t parts) {
    return most(panels, parts) * (kFetchesOfAShare * most(most(pixels, granule), threads / parts) * granule + share);
  };
  const int64_t wanted = most(threads, std::clamp<int64_t>(pixels / share, 1, threads));
  // Threads that divide the pixels, as the layer before has done, find their inputs in their own caches.
  const int64_t limit =
      std::min(std::max(2 * wanted - 1, most(threads, most(std::max<int64_t>(pixels, 1), granule))), threads);
  int64_t best = 1;
  for (int64_t parts = 2; parts <= std::min(limit, panels); ++parts) {
    if (time(parts) < time(best)) best = parts;
  }
  return best;
}

Division divide(Builder& b, const Machine& machine, const Workload& w) {
  const Size granules = max(ceilDiv(w.pixels, w.granule), 1);
  const Size threads = tasksOfBatch(threadsFor(machine, w.work), w.batches);
  // Variable work may be worth fewer threads than there are. It then keeps as many of their parts as it can.
  const Size mostThreads = threads.isConstant() ? threads : tasksOfBatch(machine.threads, w.batches);
  const Size panelParts = max(min(panelPartsOf(w, mostThreads), threads), 1);
  const Size pixelThreads = max(threads / panelParts, 1);
  const Size blockGranules = ir::ceilDiv(w.block, w.granule);
  const Size blocks = min(ceilDiv(ceilDiv(granules, blockGranules), pixelThreads) * pixelThreads, granules);

  Division division{w.batches * panelParts * blocks, min(granules, blockGranules) * w.granule};
  const Shape parts{b.name(w.batches), b.name(panelParts), b.name(blocks)};
  const Shape part = unflatten(taskIndex(b, division.tasks), parts);
  const auto pixelAt = [&](const Size& i) {
    return b.name(min(boundary(b, i, parts[2], granules) * w.granule, w.pixels));
  };
  division.batch = b.name(part[0], w.batches);
  division.firstPanel = boundary(b, part[1], parts[1], w.panels);
  division.endPanel = boundary(b, part[1] + 1, parts[1], w.panels);
  division.firstPixel = pixelAt(part[2]);
  division.endPixel = pixelAt(part[2] + 1);
  return division;
}

std::pair<Size, Size> Division::after(Builder& b, const Size& panel, int64_t step, const Size& blockOfK,
                                      const Size& blocksOfK) const {
  const Size wraps = b.name((blockOfK + 1) / blocksOfK);
  const Size next = panel + wraps * step;
  return {b.name(select(b.less(next, endPanel), b.lower(next), b.lower(firstPanel)), Size::symbol(-1)),
          b.name(blockOfK + 1 - wraps * blocksOfK)};
}

Size channelsInBlock(Builder& b, const Size& channels, int64_t each, const Size& blockOfK) {
  return channels != 0 && channels % each == 0 ? each : b.name(min(channels - blockOfK * each, each));
}

int64_t channelsOfBlock(const Size& all, const Shape& taps, int64_t depth, int lanes) {
  const int64_t most = std::max<int64_t>(depth / product(taps).constant(), 1);
  if (!all.isConstant()) return most;
  const Size channels = max(all, 1);
  const Size equal = ceilDiv(channels, ceilDiv(channels, most));
  return (most < lanes ? equal : min(ceilDiv(equal, lanes) * lanes, channels)).constant();
}

}  // namespace sol::cpu
