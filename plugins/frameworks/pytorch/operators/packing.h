// Packed sequences: the rows of all sequences that still go on at step 0, then those at step 1, and so on. The
// sequences are sorted with the longest first, and `batch_sizes` counts them at each step.
#pragma once

#include "plugins/frameworks/pytorch/call.h"

namespace sol::pytorch {

class Packing {
 public:
  Packing(Value counts, Size rows, Size batch);

  // [steps, batch, 1...] of that rank: whether a sequence has an element at a step.
  Value active(int rank) const;
  // From [rows, ...] to [steps, batch, ...], and back. The first checks that the counts describe that many of each.
  Value padded(Call& c, Value packed, Value filling) const;
  Value packed(Value padded) const;

 private:
  Value counts_;
  Value ends_;
  Size rows_;
  Size batch_;
};

}  // namespace sol::pytorch
