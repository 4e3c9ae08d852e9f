#include "plugins/devices/cpu/gemm/packed_a.h"

#include "plugins/devices/cpu/gemm/microkernel.h"

namespace sol::cpu {
namespace {

constexpr int64_t kFeaturesWorthCopying = 256;
constexpr int64_t kColumnsWorthCopying = 128;

}  // namespace

PackedA::PackedA(const Contraction& contraction, int rows, int lanes, int64_t channels, Size scratch)
    : c_(contraction),
      rows_(rows),
      lanes_(lanes),
      // With room for the last store's surplus, and an odd number of vectors, to spread over the sets of the cache.
      micropanelFloats_((ir::ceilDiv(channels * rows, 2 * lanes).constant() * 2 + 1) * lanes),
      scratch_(std::move(scratch)) {}

bool PackedA::isWorthCopying(const Contraction& p, int lanes) {
  return p.node().op == Op::Matmul && !provablyLess(p.n(), kFeaturesWorthCopying) &&
         !provablyLess(p.m(), kColumnsWorthCopying) && p.inputLiesAlongM(lanes) && !p.inputLiesAlongChannels(lanes);
}

Size PackedA::scratchFloats(const Size& columns) const { return ceilDiv(columns, rows_) * micropanelFloats_; }

// It stores whole vectors, whose surplus the next channel overwrites.
void PackedA::fetch(Builder& b, const Size& batch, const Size& firstColumn, const Size& endColumn,
                    const Size& firstChannel, const Size& channels) const {
  const Size micropanels = b.name(ceilDiv(endColumn - firstColumn, rows_));
  b.loop(channels, [&](const Size& channel) {
    b.loop(micropanels, [&](const Size& micropanel) {
      for (int row = 0; row < rows_; row += lanes_) {
        const Size column = b.consecutive(firstColumn + micropanel * rows_ + row, c_.m(), lanes_);
        storeScratch(b, slotOf(micropanel, row, channel),
                     c_.input(b, batch, column, firstChannel + channel, {}, {lanes_, b.less(column, c_.m())}));
      }
    });
  });
}

Value PackedA::read(Builder& b, const Size& micropanel, const Size& row, const Size& channel) const {
  return loadScratch(b, slotOf(micropanel, row, channel), 1);
}

}  // namespace sol::cpu
