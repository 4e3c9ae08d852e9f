// Matmul and convolution with lanes over pixels or tokens. A task packs a block of columns into panels that stay in the
// L2 cache, and streams the weights past them, a strip of rows at a time, and as a rule straight from the framework's
// memory.
#include "plugins/devices/cpu/division.h"
#include "plugins/devices/cpu/product.h"
#include "plugins/devices/cpu/summation.h"
#include "plugins/devices/cpu/tile.h"

namespace sol::cpu {
namespace {

constexpr int kPrefetchedRows = 2;
constexpr int64_t kRowsWorthCopying = 512;
constexpr int kCopiedStrips = 16;

class Contraction {
 public:
  Contraction(Builder& b, const Product& product, const Machine& machine, const Schedule& schedule)
      : b_(b),
        p_(product),
        rows_(schedule.rows),
        vectors_(schedule.vectors),
        lanes_(machine.isa.lanes),
        width_(vectors_ * lanes_),
        taps_(ir::product(p_.taps()).constant()),
        blocks_(p_.channels(), p_.taps(), lanes_) {
    const bool copies = taps_ == 1 && !provablyLess(p_.rows(), kRowsWorthCopying) &&
                        !p_.weightsLieAlongChannels(lanes_) && p_.weightsLieAlongRows(lanes_);
    copiedRows_ = copies ? kCopiedStrips * rows_ : 0;
    // Each block copies the weights anew. At half the depth, it holds twice the columns.
    passChannels_ = std::max<int64_t>(schedule.depth / (copies ? 2 : taps_), 1);
    turns_ =
        taps_ == 1 && (p_.isGradient() || (!p_.inputLiesAlongColumns(lanes_) && p_.inputLiesAlongChannels(lanes_)));
    if (p_.channels().isConstant()) {  // Equal passes, with no short one at the end.
      const Size channels = max(p_.channels(), 1);
      passChannels_ = ceilDiv(channels, ceilDiv(channels, passChannels_)).constant();
    }
    if (turns_) passChannels_ = ir::ceilDiv(passChannels_, lanes_).constant() * lanes_;
    passChannels_ = blocks_.passChannels(passChannels_);
    passes_ = max(ceilDiv(p_.channels(), passChannels_), 1);
    panelFloats_ = passChannels_ * taps_ * width_;
    blockPanels_ = std::max<int64_t>(int64_t{schedule.blockKiB} * 256 / panelFloats_, 1);

    const Size columnVectors = ceilDiv(p_.columns(), lanes_);
    const Size panels = ceilDiv(p_.columns(), width_);
    const Size strips = ceilDiv(p_.rows(), rows_);
    const Size threads =
        ceilDiv(threadsFor(machine, p_.batches() * p_.rows() * p_.depth() * columnVectors), p_.batches());
    const Size columnThreads = max(min(panels / schedule.share, threads), 1);
    const Size columnBlocks = min(ceilDiv(ceilDiv(panels, blockPanels_), columnThreads) * columnThreads, panels);
    const Size rowBlocks = min(ceilDiv(threads, columnThreads), strips);
    grid_.tasks = p_.batches() * rowBlocks * columnBlocks;

    // Sums wait in scratch memory between passes, so then every strip needs a place of its own.
    sums_ = blockPanels_ * panelFloats_;
    const Size keptStrips = passes_ == 1 ? 1 : ceilDiv(strips, rowBlocks);
    sumFloats_ = keptStrips * blockPanels_ * rows_ * width_;
    copies_ = sums_ + blocks_.scratchFloats(sumFloats_);
    copiedLine_ = ir::ceilDiv(copiedRows_, lanes_).constant() * lanes_;
    grid_.scratchFloats = copies_ + passChannels_ * copiedLine_;

    const Shape parts{b.name(p_.batches()), b.name(rowBlocks), b.name(columnBlocks)};
    const Shape part = unflatten(taskIndex(b, grid_.tasks), parts);
    batch_ = b.name(part[0], p_.batches());
    const auto rowAt = [&](const Size& i) { return b.name(min(boundary(b, i, parts[1], strips) * rows_, p_.rows())); };
    const auto columnAt = [&](const Size& i) {
      return b.name(min(boundary(b, i, parts[2], panels) * width_, p_.columns()));
    };
    rowBegin_ = rowAt(part[1]);
    rowEnd_ = rowAt(part[1] + 1);
    columnBegin_ = columnAt(part[2]);
    columnEnd_ = columnAt(part[2] + 1);
  }

  Grid emit() {
    tiled();
    return grid_;
  }

 private:
  Shape firstTap() const { return Shape(p_.taps().size()); }

  void tiled() {
    b_.loop(passes_, [&](const Size& pass) {
      const Size first = pass * passChannels_;
      const Size count = channelsInPass(b_, p_.channels(), passChannels_, pass);
      turns_ ? packTurning(first, count) : pack(first, count);
      const auto strips = [&](const Size& begin, const Size& end) {
        b_.loop(begin, end, rows_, [&](const Size& row) {
          const Size sums = sums_ + (passes_ == 1 ? 0 : (row - rowBegin_) * blockPanels_ * width_);
          multiply(row, row - begin, pass, count, sums);
          b_.ifLess(passes_ - 2, pass, [&] { epilogue(row, sums); });
        });
      };
      if (copiedRows_ == 0) return strips(rowBegin_, rowEnd_);
      b_.loop(rowBegin_, rowEnd_, copiedRows_, [&](const Size& begin) {
        const Size rows = b_.name(min(rowEnd_ - begin, copiedRows_));
        copyWeights(begin, rows, first, count);
        strips(begin, b_.name(begin + rows));
      });
    });
  }

  // Weights that lie along long rows give a strip a few bytes of each page, all in the same sets of the caches. Read in
  // place, they can take longer than the arithmetic.
  void copyWeights(const Size& firstRow, const Size& rows, const Size& firstChannel, const Size& count) {
    b_.loop(count, [&](const Size& channel) {
      forEachVector(b_, 0, rows, rows, lanes_, [&](const Size&, const Size& first, const Lanes& lanes) {
        const Size row = b_.consecutive(firstRow + first, p_.rows(), lanes_);
        storeScratch(b_, copies_ + channel * copiedLine_ + first,
                     p_.weight(b_, batch_, row, firstChannel + channel, firstTap(), lanes));
      });
    });
  }

  // Where a column lies among the block's panels, each of which takes `panelFloats`.
  Size slotOf(const Size& column, int64_t panelFloats) const {
    const Size local = b_.name(column - columnBegin_);
    return local / width_ * panelFloats + local % width_;
  }

  void pack(const Size& firstChannel, const Size& count) {
    const auto copy = [&](const Size& channel, const Shape& tap, const Size& column, const Size& first,
                          const Lanes& lanes) {
      storeScratch(b_, slotOf(first, panelFloats_) + (channel * taps_ + flatten(tap, p_.taps())) * width_,
                   p_.input(b_, batch_, column, firstChannel + channel, tap, lanes));
    };
    if (taps_ == 1 && p_.inputLiesAlongColumns(lanes_)) {
      b_.loop(count, [&](const Size& channel) {
        forEachVector(b_, columnBegin_, columnEnd_, p_.columns(), lanes_,
                      [&](const Size& column, const Size& first, const Lanes& lanes) {
                        copy(channel, firstTap(), column, first, lanes);
                      });
      });
      return;
    }
    // Channels innermost: the masks and the lanes' offsets are then worked out once for all of them.
    b_.loop(columnBegin_, columnEnd_, lanes_, [&](const Size& start) {
      withVector(b_, start, p_.columns(), lanes_, [&](const Size& column, const Size& first, const Lanes& lanes) {
        b_.loop(count, [&](const Size& channel) {
          forEachTap(b_, p_.taps(), [&](const Shape& tap) { copy(channel, tap, column, first, lanes); });
        });
      });
    });
  }

  // Reads along the channels, and transposes a square at a time in registers.
  void packTurning(const Size& firstChannel, const Size& count) {
    b_.loop(columnBegin_, columnEnd_, lanes_, [&](const Size& start) {
      const Shape columns = tileRows(b_, start, lanes_, p_.columns());
      b_.loop(0, count, lanes_, [&](const Size& done) {
        withVector(b_, firstChannel + done, p_.channels(), lanes_,
                   [&](const Size& channel, const Size&, const Lanes& lanes) {
                     std::vector<Value> square;
                     for (const Size& column : columns)
                       square.push_back(p_.input(b_, batch_, column, channel, firstTap(), lanes));
                     square = transposed(square);
                     const Size slot = slotOf(start, panelFloats_) + done * width_;
                     for (int i = 0; i < lanes_; ++i) storeScratch(b_, slot + i * width_, square[i]);
                   });
      });
    });
  }

  void multiply(const Size& firstRow, const Size& firstCopied, const Size& pass, const Size& count, const Size& sums) {
    const Size firstChannel = pass * passChannels_;
    const auto resume = passes_ == 1 ? std::nullopt : std::optional(blocks_.resumes(b_, pass, passChannels_));
    const Shape rows = tileRows(b_, firstRow, rows_, p_.rows());
    const auto tile = [&](const Size& panel, int vectors) {
      // Each panel fetches a few rows of the next strip, so that the fetching is spread over the whole of this one.
      Shape ahead;
      for (int i = 0; i < kPrefetchedRows && copiedRows_ == 0; ++i) {
        ahead.push_back(b_.name(firstRow + rows_ + (panel * kPrefetchedRows + i) % rows_));
      }
      const Size result = sums + panel * rows_ * width_;
      Tile{.rows = rows_,
           .vectors = vectors,
           .lanes = lanes_,
           .steps = count,
           .taps = p_.taps(),
           .panel = panel * panelFloats_,
           .result = result,
           .width = width_,
           .scalar =
               [&](int row, const Size& step, const Shape& tap) {
                 return copiedRows_ == 0 ? p_.weight(b_, batch_, rows[row], firstChannel + step, tap)
                                         : loadScratch(b_, copies_ + step * copiedLine_ + firstCopied + row, 1);
               },
           .resume = resume,
           .prefetch =
               [&](const Size& step) {
                 for (const Size& row : ahead) p_.prefetchWeight(b_, batch_, row, firstChannel + step);
               }}
          .emit(b_);
      blocks_.close(b_, pass, passChannels_, result, rows_ * width_, sumFloats_);
    };
    const Size vectors = b_.name(ceilDiv(columnEnd_ - columnBegin_, lanes_));
    const Size whole = vectors / vectors_;
    b_.loop(whole, [&](const Size& panel) { tile(panel, vectors_); });
    const Size leftOver = ceilDiv(p_.columns(), lanes_) % vectors_;
    for (int narrow = 1; narrow < vectors_; ++narrow) {
      if (leftOver.isConstant() && leftOver != narrow) continue;
      b_.branch(compute(Op::Equal, {b_.lower(vectors % vectors_), b_.lower(narrow)}), [&] { tile(whole, narrow); });
    }
  }

  void epilogue(const Size& firstRow, const Size& sums) {
    b_.loop(b_.name(min(rowEnd_ - firstRow, rows_)), [&](const Size& row) {
      forEachVector(b_, columnBegin_, columnEnd_, p_.columns(), lanes_,
                    [&](const Size& column, const Size& first, const Lanes& lanes) {
                      const Size slot = sums + row * width_ + slotOf(first, int64_t{rows_} * width_);
                      p_.write(b_, batch_, firstRow + row, column, lanes, loadScratch(b_, slot, lanes_));
                    });
    });
  }

  Builder& b_;
  const Product& p_;
  const int rows_;
  const int vectors_;
  const int lanes_;
  const int width_;
  const int64_t taps_;
  const PassBlocks blocks_;
  bool turns_;
  int64_t passChannels_;
  int64_t panelFloats_;
  int64_t blockPanels_;
  Size passes_;
  Size sums_;
  Size sumFloats_;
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

}  // namespace

Grid lowerContraction(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine,
                      const Schedule& schedule) {
  const Product product(kernel, anchor);
  return withFewColumns(b, product, machine, [&] { return Contraction(b, product, machine, schedule).emit(); });
}

}  // namespace sol::cpu
