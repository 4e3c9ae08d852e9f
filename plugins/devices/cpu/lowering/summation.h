// Blocked summation: a long sum is the total of partial sums. The rounding error of one running sum grows with its
// length, and its terms stop counting once it is 2^24 times as large as they are. No block depends on the schedule, so
// tuning changes no result's bits.
#pragma once

#include "plugins/devices/cpu/lowering/lowering.h"

namespace sol::cpu {

// The sums of `count` steps from `begin` on.
using PartialSums = std::function<std::vector<Value>(const Size& begin, const Size& count)>;

// For `sums` vectors that are summed in registers, `block` steps at a time.
std::vector<Value> sumInBlocks(Builder& b, int sums, int lanes, const Size& steps, int64_t block,
                               const PartialSums& partial);

// Blocked summation for a matmul whose accumulators wait in scratch memory between its cache blocks of K. A partial sum
// spans a whole number of cache blocks. The totals of the finished partial sums lie after the accumulators.
class PartialTotals {
 public:
  PartialTotals(const Size& channels, const Shape& taps, int lanes);

  // The channels of one cache block: near `wanted`, and for a long K a divisor of a partial sum's length.
  int64_t blockChannels(int64_t wanted) const;
  Size scratchFloats(const Size& accumulators) const { return isLong_ ? accumulators * 2 : accumulators; }

  // Whether this cache block, of `channels` each, adds to the accumulators rather than starts from zero.
  Value resumes(Builder& b, const Size& blockOfK, int64_t channels) const;
  // Call it after a cache block has stored `floats` accumulators at `offset`, out of `accumulators` in all. If a
  // partial sum ends there, it is added to the totals. After the last cache block, the whole sums lie at `offset`.
  void close(Builder& b, const Size& blockOfK, int64_t channels, const Size& offset, int floats,
             const Size& accumulators) const;

 private:
  Size channels_;
  int lanes_;
  bool isLong_;
};

}  // namespace sol::cpu
