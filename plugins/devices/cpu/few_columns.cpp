// Products with so few pixels or tokens that they are bound by the speed of memory. Weights are read once, in the order
// in which they lie.
#include "plugins/devices/cpu/product.h"
#include "plugins/devices/cpu/summation.h"
#include "plugins/devices/cpu/tile.h"

namespace sol::cpu {
namespace {

constexpr int64_t kFewColumns = 4;
// Several streams keep more requests to memory in flight than one.
constexpr int kLinesAtOnce = 8;
constexpr int64_t kBlockSteps = 512;  // Of one running sum.

class FewColumns {
 public:
  FewColumns(Builder& b, const Product& product, const Machine& machine)
      : b_(b), p_(product), lanes_(machine.isa.lanes), tap_(p_.taps().size()) {
    const int strip = std::max(lanes_, kLinesAtOnce);
    const Size strips = max(ceilDiv(p_.rows(), strip), 1);
    const Size work = p_.batches() * p_.rows() * ceilDiv(p_.depth(), lanes_) * kLinesAtOnce;
    const Size blocks = min(ceilDiv(threadsFor(machine, work), max(p_.batches(), 1)), strips);
    tasks_ = p_.batches() * blocks;
    const Shape parts{b.name(p_.batches()), b.name(blocks)};
    const Shape part = unflatten(taskIndex(b, tasks_), parts);
    const auto rowAt = [&](const Size& i) { return b.name(min(boundary(b, i, parts[1], strips) * strip, p_.rows())); };
    batch_ = b.name(part[0], p_.batches());
    rowBegin_ = rowAt(part[1]);
    rowEnd_ = rowAt(part[1] + 1);
  }

  // Dot products.
  Grid alongChannels() {
    const Size line = ceilDiv(p_.channels(), lanes_) * lanes_;
    const Size totals = line * kFewColumns;
    const auto forEachChannel = [&](const Size& begin, const Size& count, const ir::loop::VectorBody& body) {
      forEachVector(b_, begin, begin + count, p_.channels(), lanes_, body);
    };
    b_.loop(p_.columns(), [&](const Size& column) {
      forEachChannel(0, p_.channels(), [&](const Size& channel, const Size& first, const Lanes& lanes) {
        storeScratch(b_, column * line + first, p_.input(b_, batch_, column, channel, tap_, lanes));
      });
    });
    b_.loop(rowBegin_, rowEnd_, kLinesAtOnce, [&](const Size& firstRow) {
      const Shape rows = tileRows(b_, firstRow, kLinesAtOnce, p_.rows());
      b_.loop(p_.columns(), [&](const Size& column) {
        const auto partial = [&](const Size& begin, const Size& count) {
          std::vector<Value> sums(kLinesAtOnce);
          for (Value& sum : sums) sum = b_.variable(splat(b_.real(0), lanes_));
          forEachChannel(begin, count, [&](const Size& channel, const Size& first, const Lanes& lanes) {
            const Value x = loadScratch(b_, column * line + first, lanes_);
            for (int i = 0; i < kLinesAtOnce; ++i) {
              b_.assign(sums[i], fma(p_.weight(b_, batch_, rows[i], channel, tap_, lanes), x, b_.read(sums[i])));
              p_.prefetchWeight(b_, batch_, firstRow + kLinesAtOnce + i, first);
            }
          });
          for (Value& sum : sums) sum = b_.read(sum);
          return sums;
        };
        const auto whole = sumInBlocks(b_, kLinesAtOnce, lanes_, p_.channels(), kBlockSteps * lanes_, partial);
        for (int i = 0; i < kLinesAtOnce; ++i) storeScratch(b_, totals + i, horizontal(Op::Add, whole[i]));
        b_.loop(b_.name(min(rowEnd_ - firstRow, kLinesAtOnce)), [&](const Size& row) {
          p_.write(b_, batch_, firstRow + row, column, {}, loadScratch(b_, totals + row, 1));
        });
      });
    });
    return {tasks_, totals + kLinesAtOnce};
  }

  // Each line of the weights, scaled, is added to the sums of all rows.
  Grid alongRows() {
    const Size rows = b_.name(rowEnd_ - rowBegin_);
    const Size line = ceilDiv(p_.rows(), lanes_) * lanes_;
    const auto forEachRow = [&](const Size& column, const ir::loop::VectorBody& body) {
      forEachVector(b_, 0, rows, rows, lanes_, [&](const Size&, const Size& first, const Lanes& lanes) {
        body(b_.consecutive(rowBegin_ + first, p_.rows(), lanes_), column * line + first, lanes);
      });
    };
    const auto addLines = [&](const Size& firstChannel, int count) {
      b_.loop(p_.columns(), [&](const Size& column) {
        std::vector<Value> factors;
        factors.reserve(count);
        for (int i = 0; i < count; ++i) factors.push_back(p_.input(b_, batch_, column, firstChannel + i, tap_, {}));
        forEachRow(column, [&](const Size& row, const Size& slot, const Lanes& lanes) {
          Value sum = loadScratch(b_, slot, lanes_);
          for (int i = 0; i < count; ++i) {
            sum = fma(p_.weight(b_, batch_, row, firstChannel + i, tap_, lanes), factors[i], sum);
            p_.prefetchWeight(b_, batch_, rowBegin_ + slot - column * line, firstChannel + count + i);
          }
          storeScratch(b_, slot, sum);
        });
      });
    };
    // The totals of the blocks lie behind one block's sums.
    const Size totals = line * kFewColumns;
    const auto forEachSum = [&](const ir::loop::VectorBody& body) {
      b_.loop(p_.columns(), [&](const Size& column) { forEachRow(column, body); });
    };
    forEachSum([&](const Size&, const Size& slot, const Lanes&) {
      for (const Size& offset : {slot, totals + slot}) storeScratch(b_, offset, splat(b_.real(0), lanes_));
    });
    const Size together = p_.channels() / kLinesAtOnce * kLinesAtOnce;
    b_.loop(0, together, kBlockSteps, [&](const Size& begin) {
      b_.loop(begin, min(begin + kBlockSteps, together), kLinesAtOnce,
              [&](const Size& channel) { addLines(channel, kLinesAtOnce); });
      forEachSum([&](const Size&, const Size& slot, const Lanes&) {
        storeScratch(b_, totals + slot, loadScratch(b_, totals + slot, lanes_) + loadScratch(b_, slot, lanes_));
        storeScratch(b_, slot, splat(b_.real(0), lanes_));
      });
    });
    b_.loop(together, p_.channels(), 1, [&](const Size& channel) { addLines(channel, 1); });
    b_.loop(p_.columns(), [&](const Size& column) {
      forEachRow(column, [&](const Size& row, const Size& slot, const Lanes& lanes) {
        const Value sum = loadScratch(b_, totals + slot, lanes_) + loadScratch(b_, slot, lanes_);
        p_.write(b_, batch_, row, column, lanes, sum);
      });
    });
    return {tasks_, totals * 2};
  }

 private:
  Builder& b_;
  const Product& p_;
  const int lanes_;
  const Shape tap_;
  Size tasks_;
  Size batch_;
  Size rowBegin_;
  Size rowEnd_;
};

}  // namespace

Grid withFewColumns(Builder& b, const Product& product, const Machine& machine, const std::function<Grid()>& tiled) {
  if (ir::product(product.taps()) != 1) return tiled();
  const bool alongChannels = product.weightsLieAlongChannels(machine.isa.lanes);
  if (!alongChannels && !product.weightsLieAlongRows(machine.isa.lanes)) return tiled();
  const auto few = [&] {
    FewColumns loops(b, product, machine);
    return alongChannels ? loops.alongChannels() : loops.alongRows();
  };
  return eitherOf(b, product.columns(), kFewColumns, few, tiled);
}

}  // namespace sol::cpu
