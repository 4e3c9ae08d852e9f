#include "plugins/devices/cpu/lowering/summation.h"

namespace sol::cpu {
namespace {

// The length of a partial sum. It has a divisor near every length of a cache block.
constexpr int64_t kBlockChannels = 3072;

}  // namespace

std::vector<Value> sumInBlocks(Builder& b, int sums, int lanes, const Size& steps, int64_t block,
                               const PartialSums& partial) {
  if (provablyLess(steps, block + 1)) return partial(0, steps);
  std::vector<Value> totals(sums);
  for (Value& total : totals) total = b.variable(splat(b.real(0), lanes));
  const int unit = steps % 4 == 0 ? 4 : 1;  // A loop that is known to take such a count is unrolled.
  b.loop(0, steps, block, [&](const Size& begin) {
    const std::vector<Value> own = partial(begin, b.name(b.name(min(steps - begin, block)) / unit) * unit);
    for (int i = 0; i < sums; ++i) b.assign(totals[i], b.read(totals[i]) + own[i]);
  });
  for (Value& total : totals) total = b.read(total);
  return totals;
}

// A convolution's sum is no longer than one filter.
PartialTotals::PartialTotals(const Size& channels, const Shape& taps, int lanes)
    : channels_(channels), lanes_(lanes), isLong_(product(taps) == 1 && !provablyLess(channels, kBlockChannels + 1)) {}

int64_t PartialTotals::blockChannels(int64_t wanted) const {
  if (!isLong_) return wanted;
  const int64_t unit = wanted < lanes_ ? 1 : lanes_;
  int64_t channels = std::min(wanted, kBlockChannels) / unit * unit;
  while (kBlockChannels % channels != 0) channels -= unit;
  return channels;
}

Value PartialTotals::resumes(Builder& b, const Size& blockOfK, int64_t channels) const {
  return b.less(0, isLong_ ? b.name(blockOfK % (kBlockChannels / channels)) : blockOfK);
}

void PartialTotals::close(Builder& b, const Size& blockOfK, int64_t channels, const Size& offset, int floats,
                          const Size& accumulators) const {
  if (!isLong_) return;
  const int64_t blocksOfK = kBlockChannels / channels;
  const Value endsBlock =
      b.less(blocksOfK - 2, b.name(blockOfK % blocksOfK)) | b.less(channels_ - 1, (blockOfK + 1) * channels);
  b.branch(endsBlock & b.less(kBlockChannels, channels_), [&] {
    b.loop(0, floats, lanes_, [&](const Size& i) {
      const Value own = loadScratch(b, offset + i, lanes_);
      const Value total =
          select(b.less(blockOfK, blocksOfK), own, loadScratch(b, accumulators + offset + i, lanes_) + own);
      storeScratch(b, offset + i, total);
      storeScratch(b, accumulators + offset + i, total);
    });
  });
}

}  // namespace sol::cpu
