// Matmul and convolution with a channels-first output, for narrow groups. Vector lanes run along M, so the
// microkernel's rows are N and its columns M: it computes the transpose of C. This is the blocking of Goto and van de
// Geijn, "Anatomy of High-Performance Matrix Multiplication" (2008), with the activations as the packed operand:
//
//   for each task's block of M, of `block` KiB, and its part of N
//     for each block of K, of `depth` terms
//       pack that block of A into panels that stay in the L2 cache, with im2col for a convolution
//       for each micropanel of `rows` features, whose weights stay in the L1 cache and are as a rule read in place
//         for each panel of `vectors` vectors: the microkernel, in registers
//         after the last block of K, the epilogue
//
// A small M goes to gemv.cpp instead.
#include "plugins/devices/cpu/gemm/blocking.h"
#include "plugins/devices/cpu/gemm/contraction.h"
#include "plugins/devices/cpu/gemm/division.h"
#include "plugins/devices/cpu/gemm/microkernel.h"
#include "plugins/devices/cpu/lowering/summation.h"

namespace sol::cpu {
namespace {

constexpr int kPrefetchedRows = 2;
constexpr int64_t kRowsWorthCopying = 512;
constexpr int kCopiedMicropanels = 16;

class ChannelsFirstGemm {
 public:
  ChannelsFirstGemm(Builder& b, const Contraction& contraction, const Machine& machine, const Schedule& schedule)
      : b_(b),
        c_(contraction),
        rows_(schedule.rows),
        vectors_(schedule.vectors),
        lanes_(machine.isa.lanes),
        width_(vectors_ * lanes_),
        taps_(ir::product(c_.taps()).constant()),
        blocks_(c_.channels(), c_.taps(), lanes_) {
    const bool copies = taps_ == 1 && !provablyLess(c_.n(), kRowsWorthCopying) && !c_.weightsLieAlongChannels(lanes_) &&
                        c_.weightsLieAlongN(lanes_);
    copiedRows_ = copies ? kCopiedMicropanels * rows_ : 0;
    // Each block copies the weights anew. At half the depth, it holds twice the columns.
    blockChannels_ = channelsOfBlock(c_.channels(), c_.taps(), schedule.depth / (copies ? 2 : 1), 1);
    transposes_ = taps_ == 1 && (c_.isGradient() || (!c_.inputLiesAlongM(lanes_) && c_.inputLiesAlongChannels(lanes_)));
    if (transposes_) blockChannels_ = ir::ceilDiv(blockChannels_, lanes_).constant() * lanes_;
    blockChannels_ = blocks_.blockChannels(blockChannels_);
    blocksOfK_ = max(ceilDiv(c_.channels(), blockChannels_), 1);
    panelFloats_ = blockChannels_ * taps_ * width_;
    blockPanels_ = std::max<int64_t>(int64_t{schedule.blockKiB} * 256 / panelFloats_, 1);

    const Size columnVectors = ceilDiv(c_.m(), lanes_);
    const Size panels = ceilDiv(c_.m(), width_);
    const Size micropanels = ceilDiv(c_.n(), rows_);
    const Size threads = ceilDiv(threadsFor(machine, c_.batches() * c_.n() * c_.k() * columnVectors), c_.batches());
    const Size columnThreads = max(min(panels / schedule.share, threads), 1);
    const Size columnBlocks = min(ceilDiv(ceilDiv(panels, blockPanels_), columnThreads) * columnThreads, panels);
    const Size rowBlocks = min(ceilDiv(threads, columnThreads), micropanels);
    grid_.tasks = c_.batches() * rowBlocks * columnBlocks;

    // Accumulators wait in scratch memory between the blocks of K, so then every micropanel needs a place of its own.
    accumulators_ = blockPanels_ * panelFloats_;
    const Size keptMicropanels = blocksOfK_ == 1 ? 1 : ceilDiv(micropanels, rowBlocks);
    accumulatorFloats_ = keptMicropanels * blockPanels_ * rows_ * width_;
    copies_ = accumulators_ + blocks_.scratchFloats(accumulatorFloats_);
    copiedLine_ = ir::ceilDiv(copiedRows_, lanes_).constant() * lanes_;
    grid_.scratchFloats = copies_ + blockChannels_ * copiedLine_;

    const Shape parts{b.name(c_.batches()), b.name(rowBlocks), b.name(columnBlocks)};
    const Shape part = unflatten(taskIndex(b, grid_.tasks), parts);
    batch_ = b.name(part[0], c_.batches());
    const auto rowAt = [&](const Size& i) {
      return b.name(min(boundary(b, i, parts[1], micropanels) * rows_, c_.n()));
    };
    const auto columnAt = [&](const Size& i) { return b.name(min(boundary(b, i, parts[2], panels) * width_, c_.m())); };
    rowBegin_ = rowAt(part[1]);
    rowEnd_ = rowAt(part[1] + 1);
    columnBegin_ = columnAt(part[2]);
    columnEnd_ = columnAt(part[2] + 1);
  }

  Grid emit() {
    b_.loop(blocksOfK_, [&](const Size& blockOfK) {
      const Size first = blockOfK * blockChannels_;
      const Size count = channelsInBlock(b_, c_.channels(), blockChannels_, blockOfK);
      pack(first, count);
      const auto micropanels = [&](const Size& begin, const Size& end) {
        b_.loop(begin, end, rows_, [&](const Size& row) {
          const Size accumulators = accumulators_ + (blocksOfK_ == 1 ? 0 : (row - rowBegin_) * blockPanels_ * width_);
          multiply(row, row - begin, blockOfK, count, accumulators);
          b_.ifLess(blocksOfK_ - 2, blockOfK, [&] { epilogue(row, accumulators); });
        });
      };
      if (copiedRows_ == 0) return micropanels(rowBegin_, rowEnd_);
      b_.loop(rowBegin_, rowEnd_, copiedRows_, [&](const Size& begin) {
        const Size rows = b_.name(min(rowEnd_ - begin, copiedRows_));
        copyWeights(begin, rows, first, count);
        micropanels(begin, b_.name(begin + rows));
      });
    });
    return grid_;
  }

 private:
  Shape firstTap() const { return Shape(c_.taps().size()); }

  // Packs some micropanels of B. If B is contiguous along a long N, a micropanel has a few bytes of each page, all in
  // the same cache sets, and reading it in place can take longer than the arithmetic.
  void copyWeights(const Size& firstRow, const Size& rows, const Size& firstChannel, const Size& count) {
    b_.loop(count, [&](const Size& channel) {
      forEachVector(b_, 0, rows, rows, lanes_, [&](const Size&, const Size& first, const Lanes& lanes) {
        const Size row = b_.consecutive(firstRow + first, c_.n(), lanes_);
        storeScratch(b_, copies_ + channel * copiedLine_ + first,
                     c_.weight(b_, batch_, row, firstChannel + channel, firstTap(), lanes));
      });
    });
  }

  // Where a column lies among the block's panels, each of which takes `panelFloats`.
  Size slotOf(const Size& column, int64_t panelFloats) const {
    const Size local = b_.name(column - columnBegin_);
    return local / width_ * panelFloats + local % width_;
  }

  void pack(const Size& firstChannel, const Size& count) {
    if (transposes_) return packTransposing(firstChannel, count);
    const auto copy = [&](const Size& channel, const Shape& tap, const Size& column, const Size& first,
                          const Lanes& lanes) {
      storeScratch(b_, slotOf(first, panelFloats_) + (channel * taps_ + flatten(tap, c_.taps())) * width_,
                   c_.input(b_, batch_, column, firstChannel + channel, tap, lanes));
    };
    if (taps_ == 1 && c_.inputLiesAlongM(lanes_)) {
      b_.loop(count, [&](const Size& channel) {
        forEachVector(b_, columnBegin_, columnEnd_, c_.m(), lanes_,
                      [&](const Size& column, const Size& first, const Lanes& lanes) {
                        copy(channel, firstTap(), column, first, lanes);
                      });
      });
      return;
    }
    // The loop over the channels is the inner one, so the masks and the lanes' offsets are worked out once for all of
    // them.
    b_.loop(columnBegin_, columnEnd_, lanes_, [&](const Size& start) {
      withVector(b_, start, c_.m(), lanes_, [&](const Size& column, const Size& first, const Lanes& lanes) {
        b_.loop(count, [&](const Size& channel) {
          forEachTap(b_, c_.taps(), [&](const Shape& tap) { copy(channel, tap, column, first, lanes); });
        });
      });
    });
  }

  // Reads along the channels, and transposes a square at a time in registers.
  void packTransposing(const Size& firstChannel, const Size& count) {
    b_.loop(columnBegin_, columnEnd_, lanes_, [&](const Size& start) {
      const Shape columns = tileRows(b_, start, lanes_, c_.m());
      b_.loop(0, count, lanes_, [&](const Size& done) {
        withVector(b_, firstChannel + done, c_.channels(), lanes_,
                   [&](const Size& channel, const Size&, const Lanes& lanes) {
                     std::vector<Value> square;
                     for (const Size& column : columns)
                       square.push_back(c_.input(b_, batch_, column, channel, firstTap(), lanes));
                     square = transposed(square);
                     const Size slot = slotOf(start, panelFloats_) + done * width_;
                     for (int i = 0; i < lanes_; ++i) storeScratch(b_, slot + i * width_, square[i]);
                   });
      });
    });
  }

  void multiply(const Size& firstRow, const Size& firstCopied, const Size& blockOfK, const Size& count,
                const Size& accumulators) {
    const Size firstChannel = blockOfK * blockChannels_;
    const auto resume = blocksOfK_ == 1 ? std::nullopt : std::optional(blocks_.resumes(b_, blockOfK, blockChannels_));
    const Shape rows = tileRows(b_, firstRow, rows_, c_.n());
    const auto tile = [&](const Size& panel, int vectors) {
      // Each panel prefetches a few rows of the next micropanel, which spreads the prefetches over this micropanel's
      // work.
      Shape ahead;
      for (int i = 0; i < kPrefetchedRows && copiedRows_ == 0; ++i) {
        ahead.push_back(b_.name(firstRow + rows_ + (panel * kPrefetchedRows + i) % rows_));
      }
      Microkernel microkernel{.rows = rows_, .vectors = vectors, .lanes = lanes_, .steps = count, .width = width_};
      microkernel.taps = c_.taps();
      microkernel.panel = panel * panelFloats_;
      microkernel.result = accumulators + panel * rows_ * width_;
      microkernel.scalar = [&](int row, const Size& step, const Shape& tap) {
        return copiedRows_ == 0 ? c_.weight(b_, batch_, rows[row], firstChannel + step, tap)
                                : loadScratch(b_, copies_ + step * copiedLine_ + firstCopied + row, 1);
      };
      microkernel.resume = resume;
      microkernel.prefetch = [&](const Size& step) {
        for (const Size& row : ahead) c_.prefetchWeight(b_, batch_, row, firstChannel + step);
      };
      microkernel.emit(b_);
      blocks_.close(b_, blockOfK, blockChannels_, microkernel.result, rows_ * width_, accumulatorFloats_);
    };
    const Size vectors = b_.name(ceilDiv(columnEnd_ - columnBegin_, lanes_));
    const Size whole = vectors / vectors_;
    b_.loop(whole, [&](const Size& panel) { tile(panel, vectors_); });
    const Size leftOver = ceilDiv(c_.m(), lanes_) % vectors_;
    for (int narrow = 1; narrow < vectors_; ++narrow) {
      if (leftOver.isConstant() && leftOver != narrow) continue;
      b_.branch(compute(Op::Equal, {b_.lower(vectors % vectors_), b_.lower(narrow)}), [&] { tile(whole, narrow); });
    }
  }

  void epilogue(const Size& firstRow, const Size& accumulators) {
    b_.loop(b_.name(min(rowEnd_ - firstRow, rows_)), [&](const Size& row) {
      forEachVector(b_, columnBegin_, columnEnd_, c_.m(), lanes_,
                    [&](const Size& column, const Size& first, const Lanes& lanes) {
                      const Size slot = accumulators + row * width_ + slotOf(first, int64_t{rows_} * width_);
                      c_.write(b_, batch_, firstRow + row, column, lanes, loadScratch(b_, slot, lanes_));
                    });
    });
  }

  Builder& b_;
  const Contraction& c_;
  const int rows_;
  const int vectors_;
  const int lanes_;
  const int width_;
  const int64_t taps_;
  const PartialTotals blocks_;
  bool transposes_;
  int64_t blockChannels_;
  int64_t panelFloats_;
  int64_t blockPanels_;
  Size blocksOfK_;
  Size accumulators_;
  Size accumulatorFloats_;
  Size copies_;
  int copiedRows_;  // 0 if the weights are read in place.
  int64_t copiedLine_;
  Grid grid_;
  Size batch_;
  Size rowBegin_;
  Size rowEnd_;
  Size columnBegin_;
  Size columnEnd_;
};

Grid lowerChannelsFirst(Builder& b, const Site& site, const Schedule& schedule) {
  const Contraction contraction(site);
  const auto tiled = [&] { return ChannelsFirstGemm(b, contraction, site.machine, schedule).emit(); };
  return withGemv(b, contraction, site.machine, tiled);
}

bool matches(const Site& site) {
  return isContraction(site.node()) && (site.node().op != Op::Conv || !Contraction(site).hasFewFilters());
}

// Dividing N makes each thread pack all of A, and dividing M makes each read all of B. So divide whichever is longer.
Schedule heuristic(const Site& site) {
  const Machine& machine = site.machine;
  Schedule schedule = channelsFirstBlocking(machine.isa);
  const int64_t share = Contraction(site).n().nominal() / (schedule.vectors * machine.isa.lanes * machine.threads);
  schedule.share = static_cast<int>(std::clamp<int64_t>(share, 2, kNever));
  return schedule;
}

std::vector<Schedule> candidates(const Site& site, const Schedule& centre, const ir::Search& search) {
  const Contraction contraction(site);
  const BlockingSpace space{.tiles = [&](const Schedule&) { return channelsFirstTiles(site.machine.isa); },
                            .m = search.valueOf(contraction.m()),
                            .k = search.valueOf(contraction.k()),
                            .lanesOfShare = site.machine.isa.lanes,
                            .threads = site.machine.threads};
  return space.around(centre, search.reach);
}

}  // namespace

extern constexpr KernelKind kChannelsFirstGemm{matches, lowerChannelsFirst, kBlockingKnobs, heuristic, candidates};

}  // namespace sol::cpu
