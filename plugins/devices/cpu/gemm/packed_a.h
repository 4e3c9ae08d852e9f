// Packs a matmul's A into micropanels, in the order in which the microkernel reads it, if A is contiguous along M. Read
// in place, each step along K would touch another page, and often the same cache set.
#pragma once

#include "plugins/devices/cpu/gemm/contraction.h"

namespace sol::cpu {

class PackedA {
 public:
  // A micropanel has `rows` positions along M, and at most `channels` along K.
  PackedA(const Contraction& contraction, int rows, int lanes, int64_t channels, Size scratch);

  static bool isWorthCopying(const Contraction& contraction, int lanes);

  Size scratchFloats(const Size& columns) const;
  void fetch(Builder& b, const Size& batch, const Size& firstColumn, const Size& endColumn, const Size& firstChannel,
             const Size& channels) const;

  // `micropanel` and `channel` count from the first that fetch() copied.
  Value read(Builder& b, const Size& micropanel, const Size& row, const Size& channel) const;

 private:
  Size slotOf(const Size& micropanel, const Size& row, const Size& channel) const {
    return scratch_ + micropanel * micropanelFloats_ + channel * rows_ + row;
  }

  const Contraction& c_;
  int rows_;
  int lanes_;
  int64_t micropanelFloats_;
  Size scratch_;
};

}  // namespace sol::cpu
