#include "plugins/devices/cpu/gemm/division.h"

namespace sol::cpu {

Division divide(Builder& b, const Machine& machine, const Workload& w) {
  const Size granules = max(ceilDiv(w.pixels, w.granule), 1);
  const Size threads = ceilDiv(threadsFor(machine, w.work), max(w.batches, 1));
  const Size panelParts = max(min(threads / max(min(w.pixels / w.share, threads), 1), w.panels), 1);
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
