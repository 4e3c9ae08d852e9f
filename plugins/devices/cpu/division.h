// How a product's pixels and panels of features are divided among tasks.
#pragma once

#include "plugins/devices/cpu/lowering.h"

namespace sol::cpu {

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

  // The first panel and the pass that follow these, for a task that takes all passes of `step` panels at a time. After
  // its last, its thread is likely to start on the same panels with the next block of pixels.
  std::pair<Size, Size> after(Builder& b, const Size& panel, int64_t step, const Size& pass, const Size& passes) const;
};

Division divide(Builder& b, const Machine& machine, const Workload& workload);

// The channels in each of the equal passes that keep a pass's sums near `depth` terms.
int64_t channelsOfPass(const Size& channels, const Shape& taps, int64_t depth, int lanes);
// Those of one pass. The last may have fewer than `each`.
Size channelsInPass(Builder& b, const Size& channels, int64_t each, const Size& pass);

}  // namespace sol::cpu
