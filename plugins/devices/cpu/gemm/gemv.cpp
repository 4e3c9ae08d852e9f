// Contractions with an M below 4 (GEMV), as in decoding a token. Memory bounds their speed, so they do not pack B, and
// read it once, in the order in which it lies. Tasks divide N.
//
//   B contiguous along K: a dot product from each quarter of the task's part at a time, against one row of A, which
//     stays in the L1 cache. Memory gives a few long streams faster than one, and faster than neighbouring rows at
//     once.
//   B contiguous along N: eight rows of B at a time, scaled by elements of A, update accumulators in the L1 cache.
#include "plugins/devices/cpu/gemm/contraction.h"
#include "plugins/devices/cpu/gemm/microkernel.h"
#include "plugins/devices/cpu/lowering/summation.h"

namespace sol::cpu {
namespace {

constexpr int64_t kGemvLimit = 4;
// They share each load of A, and hide the latency of a multiply-add.
constexpr int kLinesAtOnce = 8;
constexpr int kStreams = 4;
constexpr int64_t kBlockSteps = 512;  // The steps in one partial sum. See summation.h.

class Gemv {
 public:
  // Tasks divide N at multiples of `run`.
  Gemv(Builder& b, const Contraction& contraction, const Machine& machine, int run)
      : b_(b), c_(contraction), lanes_(machine.isa.lanes), tap_(c_.taps().size()) {
    const Size runs = max(ceilDiv(c_.n(), run), 1);
    const Size work = c_.batches() * c_.n() * ceilDiv(c_.k(), lanes_) * kLinesAtOnce;
    const Size blocks = min(ceilDiv(threadsFor(machine, work), max(c_.batches(), 1)), runs);
    tasks_ = c_.batches() * blocks;
    const Shape parts{b.name(c_.batches()), b.name(blocks)};
    const Shape part = unflatten(taskIndex(b, tasks_), parts);
    const auto rowAt = [&](const Size& i) { return b.name(min(boundary(b, i, parts[1], runs) * run, c_.n())); };
    batch_ = b.name(part[0], c_.batches());
    rowBegin_ = rowAt(part[1]);
    rowEnd_ = rowAt(part[1] + 1);
  }

  // Dot products.
  Grid alongK() {
    const Size line = ceilDiv(c_.channels(), lanes_) * lanes_;
    const Size totals = line * kGemvLimit;
    const auto forEachChannel = [&](const Size& begin, const Size& count, const ir::loop::VectorBody& body) {
      forEachVector(b_, begin, begin + count, c_.channels(), lanes_, body);
    };
    b_.loop(c_.m(), [&](const Size& column) {
      forEachChannel(0, c_.channels(), [&](const Size& channel, const Size& first, const Lanes& lanes) {
        storeScratch(b_, column * line + first, c_.input(b_, batch_, column, channel, tap_, lanes));
      });
    });
    const Size length = b_.name(ceilDiv(rowEnd_ - rowBegin_, kStreams));
    b_.loop(rowBegin_, rowBegin_ + length, 1, [&](const Size& firstRow) {
      // Rows past the end repeat the last.
      const Shape rows = ir::mapped(ir::axesBetween(0, kStreams),
                                    [&](int i) { return b_.name(min(firstRow + length * i, rowEnd_ - 1), c_.n()); });
      b_.loop(c_.m(), [&](const Size& column) {
        const auto partial = [&](const Size& begin, const Size& count) {
          std::vector<Value> sums(kStreams);
          for (Value& sum : sums) sum = b_.variable(splat(b_.real(0), lanes_));
          forEachChannel(begin, count, [&](const Size& channel, const Size& first, const Lanes& lanes) {
            const Value x = loadScratch(b_, column * line + first, lanes_);
            for (int i = 0; i < kStreams; ++i) {
              b_.assign(sums[i], fma(c_.weight(b_, batch_, rows[i], channel, tap_, lanes), x, b_.read(sums[i])));
              if (!hasAdjacentRows()) c_.prefetchWeight(b_, batch_, rows[i] + 1, first);
            }
          });
          for (Value& sum : sums) sum = b_.read(sum);
          return sums;
        };
        const auto whole = sumInBlocks(b_, kStreams, lanes_, c_.channels(), kBlockSteps * lanes_, partial);
        for (int i = 0; i < kStreams; ++i) storeScratch(b_, totals + i, horizontal(Op::Add, whole[i]));
        b_.loop(kStreams, [&](const Size& i) {
          const Size row = b_.name(firstRow + length * i);
          b_.ifLess(row, rowEnd_,
                    [&] { c_.write(b_, batch_, b_.name(row, c_.n()), column, {}, loadScratch(b_, totals + i, 1)); });
        });
      });
    });
    return {tasks_, totals + kStreams};
  }

  // Adds each row of B, scaled by an element of A, to the accumulators of the task's part of N.
  Grid alongN() {
    const Size rows = b_.name(rowEnd_ - rowBegin_);
    const Size line = ceilDiv(c_.n(), lanes_) * lanes_;
    const auto forEachRow = [&](const Size& column, const ir::loop::VectorBody& body) {
      forEachVector(b_, 0, rows, rows, lanes_, [&](const Size&, const Size& first, const Lanes& lanes) {
        body(b_.consecutive(rowBegin_ + first, c_.n(), lanes_), column * line + first, lanes);
      });
    };
    const auto addLines = [&](const Size& firstChannel, int count) {
      b_.loop(c_.m(), [&](const Size& column) {
        std::vector<Value> factors;
        factors.reserve(count);
        for (int i = 0; i < count; ++i) factors.push_back(c_.input(b_, batch_, column, firstChannel + i, tap_, {}));
        forEachRow(column, [&](const Size& row, const Size& slot, const Lanes& lanes) {
          Value sum = loadScratch(b_, slot, lanes_);
          for (int i = 0; i < count; ++i) {
            sum = fma(c_.weight(b_, batch_, row, firstChannel + i, tap_, lanes), factors[i], sum);
            c_.prefetchWeight(b_, batch_, rowBegin_ + slot - column * line, firstChannel + count + i);
          }
          storeScratch(b_, slot, sum);
        });
      });
    };
    // Scratch memory holds the current partial sums, and after them the totals of the finished ones.
    const Size totals = line * kGemvLimit;
    const auto forEachSum = [&](const ir::loop::VectorBody& body) {
      b_.loop(c_.m(), [&](const Size& column) { forEachRow(column, body); });
    };
    forEachSum([&](const Size&, const Size& slot, const Lanes&) {
      for (const Size& offset : {slot, totals + slot}) storeScratch(b_, offset, splat(b_.real(0), lanes_));
    });
    const Size together = c_.channels() / kLinesAtOnce * kLinesAtOnce;
    b_.loop(0, together, kBlockSteps, [&](const Size& begin) {
      // Counting in runs keeps it known which lines share a word of packed weights.
      b_.loop(b_.name(begin / kLinesAtOnce), b_.name(min(begin + kBlockSteps, together) / kLinesAtOnce), 1,
              [&](const Size& run) { addLines(run * kLinesAtOnce, kLinesAtOnce); });
      forEachSum([&](const Size&, const Size& slot, const Lanes&) {
        storeScratch(b_, totals + slot, loadScratch(b_, totals + slot, lanes_) + loadScratch(b_, slot, lanes_));
        storeScratch(b_, slot, splat(b_.real(0), lanes_));
      });
    });
    b_.loop(together, c_.channels(), 1, [&](const Size& channel) { addLines(channel, 1); });
    b_.loop(c_.m(), [&](const Size& column) {
      forEachRow(column, [&](const Size& row, const Size& slot, const Lanes& lanes) {
        const Value sum = loadScratch(b_, totals + slot, lanes_) + loadScratch(b_, slot, lanes_);
        c_.write(b_, batch_, row, column, lanes, sum);
      });
    });
    return {tasks_, totals * 2};
  }

 private:
  // The processor prefetches such rows by itself, and instructions for that only slow it down.
  bool hasAdjacentRows() const {
    const Size any = Size::index(-1, c_.n());
    const auto own = c_.weightAddress(batch_, any, 0, tap_, true);
    const auto following = c_.weightAddress(batch_, any + 1, 0, tap_, true);
    return own && following && following->offset - own->offset == c_.channels();
  }

  Builder& b_;
  const Contraction& c_;
  const int lanes_;
  const Shape tap_;
  Size tasks_;
  Size batch_;
  Size rowBegin_;
  Size rowEnd_;
};

}  // namespace

Grid withGemv(Builder& b, const Contraction& contraction, const Machine& machine, const std::function<Grid()>& tiled) {
  if (ir::product(contraction.taps()) != 1) return tiled();
  const bool alongK = contraction.weightsLieAlongChannels(machine.isa.lanes);
  if (!alongK && !contraction.weightsLieAlongN(machine.isa.lanes)) return tiled();
  const auto few = [&] {
    Gemv loops(b, contraction, machine, alongK ? kStreams : std::max(machine.isa.lanes, kLinesAtOnce));
    return alongK ? loops.alongK() : loops.alongN();
  };
  return eitherOf(b, contraction.m(), kGemvLimit, few, tiled);
}

}  // namespace sol::cpu
