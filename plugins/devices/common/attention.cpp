// A workgroup takes a block of queries past all keys, a block at a time, and never stores the scores: each query keeps
// the highest score so far, and scales its sums down when that rises. A team of threads shares a few queries, and
// divides the keys among its members for the scores, and the values' features for the sums.
#include <cmath>

#include "ir/kernel/series.h"
#include "ir/library/layers.h"
#include "plugins/devices/common/lowering.h"

namespace sol::gpu {
namespace {

enum Operand : uint8_t { kQuery, kKey, kValue, kScale, kBias, kFactors };

// A thread sums no more features than this for each query. Wider values take several workgroups.
constexpr int kMostFeatures = 16;

struct Geometry {
  Geometry(const Lowering& out, int down, int across, int rows, int keys)
      : down(down), across(across), rows(rows), keys(keys) {
    const Node& node = out.kernel[out.anchor];
    const Size& features = node.type.shape.back();
    const int64_t each = features.isConstant() ? ceilDiv(features, across).constant() : 4;
    width = features % 4 == 0 && each >= 4 ? 4 : 1;
    vectors = static_cast<int>((std::min<int64_t>(each, kMostFeatures) + width - 1) / width);
    groups = node.type.shape;
    groups.end()[-2] = ceilDiv(groups.end()[-2], down * rows);
    groups.back() = ceilDiv(features, across * vectors * width);
  }

  int down;
  int across;
  int rows;  // These three are of one thread.
  int keys;
  int vectors;
  int width;
  Shape groups;
};

class Attention {
 public:
  Attention(Workgroup& group, const Lowering& out, const Geometry& g)
      : group_(group),
        b_(group.b),
        kernel_(out.kernel),
        node_(out.kernel[out.anchor]),
        g_(g),
        block_(place(b_, group.number, g.groups)),
        own_(place(b_, group.thread, {g.down, g.across})),
        queries_(runOf(b_, block_.end()[-2] * g.down + own_[0], g.rows, node_.type.shape.end()[-2])),
        keyCount_(kernel_[node_.operands[kKey]].type.shape.end()[-2]),
        weights_(group.shared(b_.working(), int64_t{g.across} * g.keys * pitch())),
        peaks_(variables(g.rows, -HUGE_VAL)),
        totals_(variables(g.rows, 0)),
        sums_(variables(g.rows * g.vectors * g.width, 0)) {
    for (int v = 0; v < g.vectors; ++v) {
      const Size index = (block_.back() * g.vectors + v) * g.across + own_[1];
      features_.push_back(runOf(b_, index, g.width, node_.type.shape.back()));
    }
  }

  void emit() {
    const int keys = g_.across * g_.keys;
    const Size visible = isCausal() ? b_.name(min((block_.end()[-2] + 1) * g_.down * g_.rows, keyCount_)) : keyCount_;
    b_.loop(ceilDiv(visible, keys), [&](const Size& block) {
      weigh(block * keys);
      group_.barrier();
      b_.loop(b_.name(min(visible - block * keys, keys)), [&](const Size& key) { mix(block * keys, key); });
      group_.barrier();
    });
    Values totals;
    for (const Value total : totals_) totals.push_back(b_.read(total));
    totals = group_.combine(Op::Add, totals, g_.across, 1);
    for (int row = 0, sum = 0; row < g_.rows; ++row) {
      const Value ofNone = b_.real(attentionKind(node_) != ir::AttentionKind::Softmax || keyCount_ == 0 ? 0 : NAN);
      const Value norm = select(equal(b_.read(peaks_[row]), b_.real(-HUGE_VAL)), ofNone, b_.real(1) / totals[row]);
      for (const Run& run : features_) {
        std::vector<Cell> cells;
        cells.reserve(g_.width);
        for (int i = 0; i < g_.width; ++i) {
          cells.push_back({at(queries_.positions[row], run.positions[i]), b_.read(sums_[sum++]) * norm,
                           both(queries_.inside[row], run.inside[i])});
        }
        writeCells(b_, kernel_, cells);
      }
    }
  }

 private:
  bool isCausal() const { return attentionKind(node_) == ir::AttentionKind::Causal; }

  // It is odd, so that a team's members write to different banks.
  int pitch() const { return g_.down * g_.rows | 1; }

  Values variables(int count, double value) const {
    Values made;
    while (std::ssize(made) < count) made.push_back(b_.variable(b_.real(value)));
    return made;
  }

  Shape at(const Size& row, const Size& column) const {
    Shape coordinates = block_;
    coordinates.end()[-2] = row;
    coordinates.back() = column;
    return coordinates;
  }

  Value read(Operand operand, const Size& row, const Size& column) const {
    return elementOf(b_, kernel_, node_.operands[operand], at(row, column), {});
  }

  // Row by row.
  Values scores(const std::vector<Run>& keys) const {
    Values found = variables(g_.rows * g_.keys, 0);
    const Size& depth = kernel_[node_.operands[kKey]].type.shape.back();
    const int unroll = depth % 4 == 0 ? 4 : 1;
    b_.loop(depth / unroll, [&](const Size& turn) {
      for (int i = 0; i < unroll * std::ssize(found); ++i) {
        const Size step = turn * unroll + i % unroll;
        const int cell = i / unroll;
        b_.assign(found[cell], fma(read(kQuery, queries_.positions[cell / g_.keys], step),
                                   read(kKey, keys[cell % g_.keys].positions[0], step), b_.read(found[cell])));
      }
    });
    const Value scale = elementOf(b_, kernel_, node_.operands[kScale], {}, {});
    for (int cell = 0; cell < std::ssize(found); ++cell) {
      const Run& key = keys[cell % g_.keys];
      const Value score =
          fma(b_.read(found[cell]), scale, read(kBias, queries_.positions[cell / g_.keys], key.positions[0]));
      Condition inside = key.inside.front();
      if (isCausal()) inside = both(inside, b_.less(key.positions[0], queries_.positions[cell / g_.keys] + 1));
      found[cell] = inside ? select(*inside, score, b_.real(-HUGE_VAL)) : score;
    }
    return found;
  }

  void weigh(const Size& firstKey) {
    std::vector<Run> keys;
    keys.reserve(g_.keys);
    for (int k = 0; k < g_.keys; ++k) keys.push_back(runOf(b_, firstKey + own_[1] + k * g_.across, 1, keyCount_));
    const Values found = scores(keys);
    Values peaks;
    for (int row = 0; row < g_.rows; ++row) {
      peaks.push_back(b_.read(peaks_[row]));
      for (int k = 0; k < g_.keys; ++k) peaks[row] = compute(Op::Max, {peaks[row], found[row * g_.keys + k]});
    }
    peaks = group_.combine(Op::Max, peaks, g_.across, 1);
    for (int row = 0; row < g_.rows; ++row) {
      const Value origin = select(equal(peaks[row], b_.real(-HUGE_VAL)), b_.real(0), peaks[row]);
      const Value fall = flushedExpOfNegative(b_.read(peaks_[row]) - origin);
      b_.assign(peaks_[row], peaks[row]);
      Value total = b_.read(totals_[row]) * fall;
      for (int k = 0; k < g_.keys; ++k) {
        Value weight = flushedExpOfNegative(found[row * g_.keys + k] - origin);
        total = total + weight;
        if (node_.operands.size() > kFactors)
          weight = weight * read(kFactors, queries_.positions[row], keys[k].positions[0]);
        store(b_, weights_, (own_[1] + k * g_.across) * pitch() + own_[0] * g_.rows + row, {}, weight);
      }
      b_.assign(totals_[row], total);
      const int each = g_.vectors * g_.width;
      for (const Value sum : std::span(sums_).subspan(row * each, each)) b_.assign(sum, b_.read(sum) * fall);
    }
  }

  void mix(const Size& firstKey, const Size& key) {
    const Size position = b_.name(firstKey + key, keyCount_);
    for (int row = 0, sum = 0; row < g_.rows; ++row) {
      const Value weight = load(b_, weights_, key * pitch() + own_[0] * g_.rows + row, {});
      for (const Run& run : features_) {
        for (const Size& feature : run.positions) {
          b_.assign(sums_[sum], fma(weight, read(kValue, position, feature), b_.read(sums_[sum])));
          ++sum;
        }
      }
    }
  }

  Workgroup& group_;
  Builder& b_;
  const Kernel& kernel_;
  const Node& node_;
  const Geometry& g_;
  Shape block_;
  Shape own_;
  Run queries_;
  Size keyCount_;
  Array weights_;
  Values peaks_;
  Values totals_;
  Values sums_;
  std::vector<Run> features_;
};

}  // namespace

void lowerAttention(Lowering& out) {
  const Schedule& s = out.schedule;
  const auto way = [&](int down, int across, int rows, int keys) {
    const Geometry geometry(out, down, across, rows, keys);
    out.add(down * across, product(geometry.groups), [&](Workgroup& group) { Attention(group, out, geometry).emit(); });
  };
  // Decoding has one query for each head.
  out.either(
      out.kernel[out.anchor].type.shape.end()[-2], 4, [&] { way(1, s.team, 1, 1); },
      [&] { way(s.down, s.across, s.rows, s.vectors); });
}

}  // namespace sol::gpu
