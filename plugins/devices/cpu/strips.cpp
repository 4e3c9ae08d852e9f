#include "plugins/devices/cpu/strips.h"

#include "plugins/devices/cpu/tile.h"

namespace sol::cpu {
namespace {

constexpr int64_t kFeaturesWorthCopying = 256;
constexpr int64_t kColumnsWorthCopying = 128;

}  // namespace

Strips::Strips(const Product& product, int rows, int lanes, int64_t channels, Size scratch)
    : p_(product),
      rows_(rows),
      lanes_(lanes),
      // With room for the last store's surplus, and an odd number of vectors, to spread over the sets of the cache.
      stripFloats_((ir::ceilDiv(channels * rows, 2 * lanes).constant() * 2 + 1) * lanes),
      scratch_(std::move(scratch)) {}

bool Strips::areWorthCopying(const Product& p, int lanes) {
  return p.node().op == Op::Matmul && !provablyLess(p.rows(), kFeaturesWorthCopying) &&
         !provablyLess(p.columns(), kColumnsWorthCopying) && p.inputLiesAlongColumns(lanes) &&
         !p.inputLiesAlongChannels(lanes);
}

Size Strips::scratchFloats(const Size& columns) const { return ceilDiv(columns, rows_) * stripFloats_; }

// It stores whole vectors, whose surplus the next channel overwrites.
void Strips::fetch(Builder& b, const Size& batch, const Size& firstColumn, const Size& endColumn,
                   const Size& firstChannel, const Size& channels) const {
  const Size strips = b.name(ceilDiv(endColumn - firstColumn, rows_));
  b.loop(channels, [&](const Size& channel) {
    b.loop(strips, [&](const Size& strip) {
      for (int row = 0; row < rows_; row += lanes_) {
        const Size column = b.consecutive(firstColumn + strip * rows_ + row, p_.columns(), lanes_);
        storeScratch(b, slotOf(strip, row, channel),
                     p_.input(b, batch, column, firstChannel + channel, {}, {lanes_, b.less(column, p_.columns())}));
      }
    });
  });
}

Value Strips::read(Builder& b, const Size& strip, const Size& row, const Size& channel) const {
  return loadScratch(b, slotOf(strip, row, channel), 1);
}

}  // namespace sol::cpu
