// Long sums, taken in blocks. The rounding error of one running sum grows with its length, and its terms stop counting
// once it is 2^24 times as large as they are. No block depends on the schedule, so tuning changes no result's bits.
#pragma once

#include "plugins/devices/cpu/lowering.h"

namespace sol::cpu {

// The sums of `count` steps from `begin` on.
using PartialSums = std::function<std::vector<Value>(const Size& begin, const Size& count)>;

// For `sums` vectors that are summed in registers, `block` steps at a time.
std::vector<Value> sumInBlocks(Builder& b, int sums, int lanes, const Size& steps, int64_t block,
                               const PartialSums& partial);

// For a matmul whose accumulators wait in scratch memory between its passes over K. A block is a number of passes.
// Behind the accumulators, it keeps the totals of the blocks that have ended.
class PassBlocks {
 public:
  PassBlocks(const Size& channels, const Shape& taps, int lanes);

  // The channels of one pass: near `wanted`, and a divisor of a block's if there may be several blocks.
  int64_t passChannels(int64_t wanted) const;
  Size scratchFloats(const Size& accumulators) const { return isLong_ ? accumulators * 2 : accumulators; }

  // Whether a pass of that many channels adds to the accumulators, rather than starts from zero.
  Value resumes(Builder& b, const Size& pass, int64_t channels) const;
  // After a pass has stored `floats` of all the `accumulators` at `offset`. The last pass leaves the whole sums there.
  void close(Builder& b, const Size& pass, int64_t channels, const Size& offset, int floats,
             const Size& accumulators) const;

 private:
  Size channels_;
  int lanes_;
  bool isLong_;
};

}  // namespace sol::cpu
