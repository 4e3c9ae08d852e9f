// Matmuls with a few dozen rows at most, as in decoding a batch of tokens, whose B is contiguous along N. Memory gives
// such a B fastest in long runs, and the tiled kernel's cache blocks are too narrow for so little arithmetic. Tasks
// divide N, and each has its own copy of A.
//
//   for each block of N, whose accumulators stay in the L2 cache
//     for each few rows of B, and each two vectors of those: load them into registers, and prefetch the next rows
//       for each row of A: update its accumulators
//     the epilogue
#include "plugins/devices/cpu/gemm/skinny.h"

#include "plugins/devices/cpu/gemm/division.h"

namespace sol::cpu {
namespace {

constexpr int64_t kSkinnyLimit = 65;
constexpr int kVectors = 2;
constexpr int64_t kBlockOfN = 1536;
constexpr int64_t kPartialSum = 3072;  // Its terms. See summation.h.

class SkinnyGemm {
 public:
  SkinnyGemm(Builder& b, const Contraction& contraction, const Machine& machine)
      : b_(b),
        c_(contraction),
        lanes_(machine.isa.lanes),
        width_(kVectors * lanes_),
        depth_(machine.isa.registers / 4),
        k_(c_.k().constant()),
        // An odd number of vectors, to spread over the sets of the cache.
        line_((k_ / lanes_ | 1) * lanes_),
        rows_(min(c_.m(), kSkinnyLimit)),
        sums_(line_ * rows_) {
    const Size runs = c_.n() / width_;
    tasks_ = min(threadsFor(machine, c_.n() / lanes_ * k_ * max(c_.m(), kPixelsOfAFetch)), runs);
    const Size task = taskIndex(b, tasks_);
    begin_ = boundary(b, task, tasks_, runs) * width_;
    end_ = boundary(b, task + 1, tasks_, runs) * width_;
  }

  Grid emit() {
    copyA();
    const Size totals = sums_ + rows_ * (k_ > kPartialSum ? kBlockOfN : 0);
    b_.loop(begin_, end_, kBlockOfN, [&](const Size& first) {
      const Size count = b_.name(min(end_ - first, kBlockOfN));
      const Size floats = b_.name(count * c_.m());
      b_.loop(0, k_, kPartialSum, [&](const Size& begin) {
        b_.loop(0, floats, lanes_, [&](const Size& i) { storeScratch(b_, sums_ + i, splat(b_.real(0), lanes_)); });
        b_.loop(begin, b_.name(min(begin + kPartialSum, k_)), depth_, [&](const Size& channel) {
          b_.loop(0, count, width_, [&](const Size& done) { update(channel, first + done, sums_ + done * c_.m()); });
        });
        if (totals == sums_) return;
        b_.loop(0, floats, lanes_, [&](const Size& i) {
          const Value own = loadScratch(b_, sums_ + i, lanes_);
          storeScratch(b_, totals + i, select(b_.less(begin, 1), own, loadScratch(b_, totals + i, lanes_) + own));
        });
      });
      b_.loop(c_.m(), [&](const Size& row) {
        b_.loop(0, count, lanes_, [&](const Size& done) {
          const Size slot = totals + (b_.name(done / width_) * c_.m() + row) * width_ + b_.name(done % width_);
          c_.write(b_, 0, b_.consecutive(first + done, c_.n(), lanes_), row, {lanes_}, loadScratch(b_, slot, lanes_));
        });
      });
    });
    return {tasks_, totals + rows_ * kBlockOfN};
  }

 private:
  void copyA() const {
    b_.loop(c_.m(), [&](const Size& row) {
      forEachVector(b_, 0, k_, k_, lanes_, [&](const Size& channel, const Size& first, const Lanes& lanes) {
        storeScratch(b_, row * line_ + first, c_.input(b_, 0, row, channel, {}, lanes));
      });
    });
  }

  // Adds depth_ terms to the accumulators of kVectors vectors of N, which lie at `offset`, row by row.
  void update(const Size& channel, const Size& feature, const Size& offset) const {
    std::vector<Value> weights;
    for (int i = 0; i < depth_; ++i) {
      for (int v = 0; v < kVectors; ++v) {
        const Size first = feature + v * lanes_;
        weights.push_back(c_.weight(b_, 0, b_.consecutive(first, c_.n(), lanes_), channel + i, {}, {lanes_}));
        c_.prefetchWeight(b_, 0, first, channel + depth_ + i);
      }
    }
    b_.loop(c_.m(), [&](const Size& row) {
      const auto slot = [&](int v) { return offset + (row * kVectors + v) * lanes_; };
      std::vector<Value> sums =
          ir::mapped(ir::axesBetween(0, kVectors), [&](int v) { return loadScratch(b_, slot(v), lanes_); });
      for (int i = 0; i < depth_; ++i) {
        const Value factor = loadScratch(b_, row * line_ + channel + i, 1);
        for (int v = 0; v < kVectors; ++v) sums[v] = fma(factor, weights[i * kVectors + v], sums[v]);
      }
      for (int v = 0; v < kVectors; ++v) storeScratch(b_, slot(v), sums[v]);
    });
  }

  Builder& b_;
  const Contraction& c_;
  const int lanes_;
  const int width_;
  const int depth_;  // The rows of B in registers.
  const int64_t k_;
  const int64_t line_;  // From one row of A's copy to the next.
  const Size rows_;     // Those that scratch memory has room for.
  const Size sums_;     // Where the accumulators lie, after that copy.
  Size tasks_;
  Size begin_;
  Size end_;
};

// Small weights come from a cache, in any order. With many threads, each may have only short runs anyway.
bool suits(const Contraction& c, const Machine& machine) {
  constexpr int64_t kShortestRun = 128;
  constexpr int64_t kFewestWeights = 1 << 16;
  if (c.node().op != Op::Matmul || c.batches() != 1 || !c.k().isConstant() || !c.n().isConstant()) return false;
  const int lanes = machine.isa.lanes;
  const bool isLarge =
      (c.k() * c.n()).constant() >= kFewestWeights && c.n().constant() >= kShortestRun * machine.threads;
  const auto address = c.weightAddress(0, 0, 0, {});
  const bool inWholeVectors = c.k() % lanes == 0 && c.k() % 8 == 0 && c.n() % (kVectors * lanes) == 0;
  return address && address->array.dtype == DType::F32 && c.weightsLieAlongN(lanes) && inWholeVectors && isLarge;
}

}  // namespace

Grid withSkinnyGemm(Builder& b, const Contraction& contraction, const Machine& machine,
                    const std::function<Grid()>& tiled) {
  if (!suits(contraction, machine)) return tiled();
  const auto skinny = [&] { return SkinnyGemm(b, contraction, machine).emit(); };
  return eitherOf(b, contraction.m(), kSkinnyLimit, skinny, tiled);
}

}  // namespace sol::cpu
