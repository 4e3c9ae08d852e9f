// How a contraction's M (`pixels`) and its panels of N are divided among tasks.
#pragma once

#include "plugins/devices/cpu/lowering/lowering.h"

namespace sol::cpu {

// To fetch and pack a panel takes about as long as to multiply it with this fraction of a Workload's `share` of pixels.
inline constexpr int kFetchesOfAShare = 5;

// To fetch weights from memory takes at least as long as to multiply them with so many pixels.
inline constexpr int kPixelsOfAFetch = 8;

struct Workload {
  Size batches;
  Size pixels;
  Size panels;
  Size work;      // In vector operations.
  int granule;    // Blocks start at multiples of this many pixels.
  int64_t share;  // Threads divide the pixels for as long as each gets this many, and then the panels.
  int64_t block;  // The most pixels of a task, rounded up to the granule.
};

// The number of tasks, and this task's part.
struct Division {
  Size tasks;
  Size mostPixels;
  Size batch;
  Size firstPixel;
  Size endPixel;
  Size firstPanel;
  Size endPanel;

  // The panel and the block of K that come next, for prefetching. A task goes through all blocks of K for `step` panels
  // at a time. After its last, its thread is likely to start on the same panels with the next block of pixels.
  std::pair<Size, Size> after(Builder& b, const Size& panel, int64_t step, const Size& blockOfK,
                              const Size& blocksOfK) const;
};

// The tasks for each batch: the fewest with which nearly all threads have work in every round.
Size tasksOfBatch(const Size& threads, const Size& batches);
// Into how many parts `threads` threads best divide the panels of one matmul. Those of a part divide its pixels.
int64_t panelPartsFor(int64_t pixels, int64_t panels, int64_t threads, int granule, int64_t share);

Division divide(Builder& b, const Machine& machine, const Workload& workload);

// The channels in one cache block of K. The blocks are nearly equal, and each has about `depth` terms at most.
int64_t channelsOfBlock(const Size& channels, const Shape& taps, int64_t depth, int lanes);
// The channels in block number `blockOfK`. The last block may have fewer than `each`.
Size channelsInBlock(Builder& b, const Size& channels, int64_t each, const Size& blockOfK);

}  // namespace sol::cpu
