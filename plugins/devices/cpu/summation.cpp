#include "plugins/devices/cpu/summation.h"

namespace sol::cpu {
namespace {

// It has a divisor near every length of a pass.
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
PassBlocks::PassBlocks(const Size& channels, const Shape& taps, int lanes)
    : channels_(channels), lanes_(lanes), isLong_(product(taps) == 1 && !provablyLess(channels, kBlockChannels + 1)) {}

int64_t PassBlocks::passChannels(int64_t wanted) const {
  if (!isLong_) return wanted;
  const int64_t unit = wanted < lanes_ ? 1 : lanes_;
  int64_t channels = std::min(wanted, kBlockChannels) / unit * unit;
  while (kBlockChannels % channels != 0) channels -= unit;
  return channels;
}

Value PassBlocks::resumes(Builder& b, const Size& pass, int64_t channels) const {
  return b.less(0, isLong_ ? b.name(pass % (kBlockChannels / channels)) : pass);
}

void PassBlocks::close(Builder& b, const Size& pass, int64_t channels, const Size& offset, int floats,
                       const Size& accumulators) const {
  if (!isLong_) return;
  const int64_t passes = kBlockChannels / channels;
  const Value endsBlock = b.less(passes - 2, b.name(pass % passes)) | b.less(channels_ - 1, (pass + 1) * channels);
  b.branch(endsBlock & b.less(kBlockChannels, channels_), [&] {
    b.loop(0, floats, lanes_, [&](const Size& i) {
      const Value own = loadScratch(b, offset + i, lanes_);
      const Value total = select(b.less(pass, passes), own, loadScratch(b, accumulators + offset + i, lanes_) + own);
      storeScratch(b, offset + i, total);
      storeScratch(b, accumulators + offset + i, total);
    });
  });
}

}  // namespace sol::cpu
