#include "plugins/devices/cpu/gemm/packed_a.h"

#include <bit>

namespace sol::cpu {
namespace {

constexpr int64_t kFeaturesWorthCopying = 256;
constexpr int64_t kColumnsWorthCopying = 128;
constexpr int64_t kMostKeptChannels = 4096;
// Rows that lie a multiple of 4 KiB apart share the eight ways of one set of the L1 cache.
constexpr int kRowsAtOnce = 8;

bool liesAlongM(const Contraction& contraction, int lanes) {
  return contraction.inputLiesAlongM(lanes) && !contraction.inputLiesAlongChannels(lanes);
}

// An odd number of vectors spreads over the sets of the cache, and leaves room for the last store's surplus.
int64_t inOddVectors(int64_t floats, int lanes) { return (ir::ceilDiv(floats, 2 * lanes).constant() * 2 + 1) * lanes; }

}  // namespace

PackedA::PackedA(const Contraction& contraction, const Words& words, int rows, int lanes, int64_t channels,
                 Size scratch)
    : c_(contraction),
      words_(words),
      rows_(rows),
      lanes_(lanes),
      channels_(channels),
      alongM_(liesAlongM(contraction, lanes)),
      rowFloats_(inOddVectors(channels, lanes)),
      micropanelFloats_(alongM_ ? inOddVectors(channels * rows, lanes) : rows * rowFloats_),
      blocksOfK_(max(ceilDiv(words.countFor(contraction.channels()), channels), 1)),
      keptBlocks_(min(blocksOfK_, ir::ceilDiv(kMostKeptChannels, channels))),
      scratch_(std::move(scratch)) {}

bool PackedA::isWanted(const Contraction& contraction, const Words& words, int lanes) {
  if (contraction.node().op != Op::Matmul) return false;
  if (words.arePairs()) return contraction.channels() % 2 != 0 || liesAlongM(contraction, lanes);
  return !provablyLess(contraction.n(), kFeaturesWorthCopying) &&
         !provablyLess(contraction.m(), kColumnsWorthCopying) && liesAlongM(contraction, lanes);
}

bool PackedA::isNeverKept(const Contraction& contraction, const Words& words) {
  return provablyLess(kMostKeptChannels, words.countFor(contraction.channels()));
}

Size PackedA::scratchFloats(const Size& columns) const {
  return keptBlocks_ * ceilDiv(columns, rows_) * micropanelFloats_;
}

// A variable K may be far longer than its nominal size.
int64_t PackedA::floatsPerColumn() const {
  return std::clamp(words_.countFor(c_.channels()).nominal(), kMostKeptChannels / 8, kMostKeptChannels);
}

void PackedA::fetch(Builder& b, const Columns& columns, const Size& blockOfK, const Size& channels,
                    const Size& visits) {
  const Size place = b.name(min(blockOfK, keptBlocks_ - 1));
  block_ = scratch_ + b.name(place * b.name(ceilDiv(columns.end - columns.first, rows_)) * micropanelFloats_);
  const Value takesTurns = b.less(keptBlocks_, blocksOfK_) & b.less(keptBlocks_ - 2, blockOfK);
  b.branch(b.less(visits, 1) | takesTurns, [&] {
    if (alongM_) return packAlongM(b, columns, blockOfK * channels_, channels);
    packAlongK(b, columns, blockOfK * channels_, channels);
  });
}

// It stores whole vectors, whose surplus the next channel overwrites.
void PackedA::packAlongM(Builder& b, const Columns& columns, const Size& firstChannel, const Size& channels) const {
  const int count = std::min(lanes_, static_cast<int>(std::bit_ceil(static_cast<unsigned>(rows_))));
  const int together = words_.together;
  const int group = kRowsAtOnce / together;
  b.loop(0, channels, group, [&](const Size& begin) {
    const Size end = channels % group == 0 ? begin + group : b.name(min(begin + group, channels));
    b.loop(b.name(ceilDiv(columns.end - columns.first, rows_)), [&](const Size& micropanel) {
      const Size first = columns.first + micropanel * rows_;
      const auto copy = [&](bool masked) {
        b.loop(begin, end, 1, [&](const Size& channel) {
          for (int row = 0; row < rows_; row += count) {
            const Size column = b.consecutive(first + row, c_.m(), count);
            const Lanes lanes = masked ? Lanes{count, b.less(column, c_.m())} : Lanes{count};
            const auto element = [&](const Size& own) { return c_.input(b, columns.batch, column, own, {}, lanes); };
            storeScratch(b, slotOf(micropanel, row, channel),
                         words_.wordAt(b, firstChannel + channel, c_.channels(), element));
          }
          for (int i = 0; i < together; ++i)
            prefetch(b, columns.batch, first, (firstChannel + channel + 2 * group) * together + i);
        });
      };
      b.ifLess(first + ir::ceilDiv(rows_, count) * count - 1, c_.m(), [&] { copy(false); }, [&] { copy(true); });
    });
  });
}

void PackedA::packAlongK(Builder& b, const Columns& columns, const Size& firstChannel, const Size& channels) const {
  b.loop(b.name(columns.end - columns.first), [&](const Size& local) {
    const Size column = b.name(columns.first + local, c_.m());
    b.loop(0, channels, lanes_, [&](const Size& done) {
      const Size first = (firstChannel + done) * 2;
      const Value pairs = pairsFrom(b, first, c_.channels(), lanes_, [&](const Size& channel, const Lanes& lanes) {
        return c_.input(b, columns.batch, column, channel, {}, lanes);
      });
      storeScratch(b, slotOf(0, local, done), pairs);
      prefetch(b, columns.batch, columns.first + local + kRowsAtOnce / 2, first);
    });
  });
}

void PackedA::prefetch(Builder& b, const Size& batch, const Size& column, const Size& channel) const {
  const auto address =
      ir::loop::addressOf(c_.kernel(), c_.node().operands[0], c_.inputAt(batch, column, channel), true);
  if (address) ir::loop::prefetch(b, address->array, address->offset);
}

}  // namespace sol::cpu
