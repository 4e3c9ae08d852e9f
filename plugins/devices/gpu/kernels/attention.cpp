// Attention by the online softmax of Dao and others, "FlashAttention" (2022). The scores are never stored.
//
//   a workgroup takes one head's block of queries
//     for each block of keys that any of them sees
//       QK^T: a team of threads shares a few queries, and divides the keys among its members
//       each query's maximum rises to the highest score so far, and its sum and accumulators are rescaled to match
//       PV: the weights pass through shared memory, and the members divide the values' features
//     the accumulators, divided by the sum, go to the epilogue
#include "plugins/devices/gpu/kernels/attention.h"

#include <cmath>

#include "ir/loop/series.h"

namespace sol::gpu {
namespace {

using enum ir::AttentionView::Operand;

class OnlineSoftmax {
 public:
  explicit OnlineSoftmax(AttentionBlock& block)
      : block_(block),
        b_(block.b),
        g_(block.g),
        maxima_(block.variables(g_.rows, -HUGE_VAL)),
        sums_(block.variables(g_.rows, 0)) {}

  void emit() {
    block_.sweep(kValue, [&](const std::vector<Run>& keys) { return weigh(keys); });
    const Values sums =
        block_.group.combine(Op::Add, ir::mapped(sums_, [&](Value x) { return b_.read(x); }), g_.across, 1);
    const bool hasKeys = block_.kernel[block_.node.operands[kKey]].type.shape.end()[-2] != 0;
    const bool yieldsNan = block_.view.kind() == ir::AttentionKind::Softmax && hasKeys;
    for (int row = 0; row < g_.rows; ++row) {
      const Value peak = b_.read(maxima_[row]);
      const Value seesNone = equal(peak, b_.real(-HUGE_VAL));
      const Value norm = select(seesNone, b_.real(0), b_.real(1) / sums[row]);
      block_.write(0, row, yieldsNan ? select(seesNone, b_.real(NAN), norm) : norm);
      if (block_.node.op != Op::AttentionForward) continue;
      block_.writeStatistic(1, row, yieldsNan ? peak : select(seesNone, b_.real(0), peak));
      block_.writeStatistic(2, row, norm);
    }
  }

 private:
  Values weigh(const std::vector<Run>& keys) {
    Values found = block_.scores(keys);
    Values maxima;
    for (int row = 0; row < g_.rows; ++row) {
      maxima.push_back(b_.read(maxima_[row]));
      for (int k = 0; k < g_.others; ++k) maxima[row] = compute(Op::Max, {maxima[row], found[row * g_.others + k]});
    }
    maxima = block_.group.combine(Op::Max, maxima, g_.across, 1);
    for (int row = 0; row < g_.rows; ++row) {
      const Value origin = select(equal(maxima[row], b_.real(-HUGE_VAL)), b_.real(0), maxima[row]);
      const Value rescale = flushedExpOfNegative(b_.read(maxima_[row]) - origin);
      b_.assign(maxima_[row], maxima[row]);
      Value denominator = b_.read(sums_[row]) * rescale;
      for (int cell = row * g_.others; cell < (row + 1) * g_.others; ++cell) {
        found[cell] = flushedExpOfNegative(found[cell] - origin);
        denominator = denominator + found[cell];
        const auto [query, key] = block_.pairAt(cell, keys);
        if (block_.view.hasFactors()) found[cell] = found[cell] * block_.read(kFactors, query, key);
      }
      b_.assign(sums_[row], denominator);
      block_.rescale(row, rescale);
    }
    return found;
  }

  AttentionBlock& block_;
  Builder& b_;
  const AttentionGeometry& g_;
  Values maxima_;
  Values sums_;
};

void lowerAttention(Lowering& out) {
  if (out.node().op == Op::AttentionBackward) return lowerAttentionGradient(out);
  addAttentionProgram(out, 0, false, [](AttentionBlock& block) { OnlineSoftmax(block).emit(); });
}

constexpr std::array kRequired{&Schedule::down, &Schedule::across, &Schedule::rows, &Schedule::vectors,
                               &Schedule::team};

Schedule heuristic(const Site& site) {
  if (ir::loop::workingType(site.kernel) != DType::F32)
    return {.down = 8, .across = 8, .rows = 1, .vectors = 1, .team = 16};
  if (site.machine.limits.processor != 0) return {.down = 4, .across = 4, .rows = 2, .vectors = 4, .team = 8};
  return {.down = 8, .across = 16, .rows = 4, .vectors = 2, .team = 64};
}

std::vector<Schedule> candidates(const Site& site, const Schedule& s, const ir::Search& search) {
  Neighbours near{s};
  const ir::Type& type = site.kernel[site.node().operands[kQuery]].type;
  if (search.valueOf(type.shape[type.rank() - 2]) < kFewRows) {
    near.varyTeam();
  } else {
    near.vary({&Schedule::rows, &Schedule::vectors, &Schedule::across, &Schedule::down});
  }
  return near.found;
}

}  // namespace

extern constexpr KernelKind kAttention{[](const Site& site) { return isAttention(site.node()); }, lowerAttention,
                                       kRequired, heuristic, candidates};

}  // namespace sol::gpu
