// Packs a matmul's A, a block of K at a time, if the microkernel cannot read it well where it lies:
//
//   A that is contiguous along M, as in a weight gradient, becomes micropanels in the order in which the microkernel
//     reads them. In place, each step along K would touch another page, and often the same cache set. Pairs of bfloat16
//     are made of two neighbouring rows on the way.
//   Pairs with a K that may be odd are copied row by row. That aligns them, and completes the last one with a zero.
//
// A task keeps the first blocks of K that it has packed, for all its cache blocks of B.
#pragma once

#include "plugins/devices/cpu/gemm/words.h"

namespace sol::cpu {

class PackedA {
 public:
  // The positions along M that a task has.
  struct Columns {
    Size batch;
    Size first;
    Size end;
  };

  // A micropanel has `rows` positions along M, and a block of K at most `channels` words.
  PackedA(const Contraction& contraction, const Words& words, int rows, int lanes, int64_t channels, Size scratch);

  static bool isWanted(const Contraction& contraction, const Words& words, int lanes);
  // Whether K is always too long for a task to keep all its blocks.
  static bool isNeverKept(const Contraction& contraction, const Words& words);

  Size scratchFloats(const Size& columns) const;
  // The scratch memory that one more column takes, roughly.
  int64_t floatsPerColumn() const;
  // Packs a block of K, which has `channels` words. `visits` is 0 the first time that a task asks for that block.
  void fetch(Builder& b, const Columns& columns, const Size& blockOfK, const Size& channels, const Size& visits);

  // `micropanel` and `channel` count from the first of the block that fetch() was last given.
  Value read(Builder& b, const Size& micropanel, const Size& row, const Size& channel) const {
    return loadScratch(b, slotOf(micropanel, row, channel), 1);
  }

 private:
  Size slotOf(const Size& micropanel, const Size& row, const Size& channel) const {
    return block_ + micropanel * micropanelFloats_ + (alongM_ ? channel * rows_ + row : row * rowFloats_ + channel);
  }
  void packAlongM(Builder& b, const Columns& columns, const Size& firstChannel, const Size& channels) const;
  void packAlongK(Builder& b, const Columns& columns, const Size& firstChannel, const Size& channels) const;
  // `channel` counts elements, and the place may be out of range.
  void prefetch(Builder& b, const Size& batch, const Size& column, const Size& channel) const;

  const Contraction& c_;
  Words words_;
  int rows_;
  int lanes_;
  int64_t channels_;
  bool alongM_;
  int64_t rowFloats_;
  int64_t micropanelFloats_;
  Size blocksOfK_;
  Size keptBlocks_;  // All later blocks take turns in the place of the last of these.
  Size scratch_;
  Size block_;  // Where the current block lies.
};

}  // namespace sol::cpu
