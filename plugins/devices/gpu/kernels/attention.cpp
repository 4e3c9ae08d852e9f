// Attention by the online softmax of Dao and others, "FlashAttention" (2022). The scores are never stored.
//
//   a workgroup takes one head's block of queries
//     for each block of keys
//       QK^T: a team of threads shares a few queries, and divides the keys among its members
//       each query's maximum rises to the highest score so far, and its sum and accumulators are rescaled to match
//       PV: the weights pass through shared memory, and the members divide the values' features
//     the accumulators, divided by the sum, go to the epilogue
#include <cmath>

#include "ir/loop/series.h"
#include "plugins/devices/gpu/lowering/lowering.h"

namespace sol::gpu {
namespace {

using enum ir::AttentionView::Operand;

// A thread sums no more features than this for each query. Wider values take several workgroups.
constexpr int kMostFeatures = 16;

struct Geometry {
  Geometry(const Lowering& out, int down, int across, int rows, int keys)
      : down(down), across(across), rows(rows), keys(keys) {
    const Node& node = out.node();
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
  int rows;  // One thread has `rows` queries, `keys` keys of each block, and `vectors` x `width` features of V.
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
        node_(out.node()),
        g_(g),
        block_(place(b_, group.number, g.groups)),
        own_(place(b_, group.thread, {g.down, g.across})),
        queries_(runOf(b_, block_.end()[-2] * g.down + own_[0], g.rows, node_.type.shape.end()[-2])),
        keyCount_(kernel_[node_.operands[kKey]].type.shape.end()[-2]),
        weights_(group.shared(b_.working(), int64_t{g.across} * g.keys * pitch())),
        maxima_(variables(g.rows, -HUGE_VAL)),
        sums_(variables(g.rows, 0)),
        accumulators_(variables(g.rows * g.vectors * g.width, 0)) {
    for (int v = 0; v < g.vectors; ++v) {
      const Size index = (block_.back() * g.vectors + v) * g.across + own_[1];
      features_.push_back(runOf(b_, index, g.width, node_.type.shape.back()));
    }
  }

  void emit() {
    const int keys = g_.across * g_.keys;
    const Size visible = isCausal() ? b_.name(min((block_.end()[-2] + 1) * g_.down * g_.rows, keyCount_)) : keyCount_;
    b_.loop(ceilDiv(visible, keys), [&](const Size& block) {
      multiplyQK(block * keys);
      group_.barrier();
      b_.loop(b_.name(min(visible - block * keys, keys)), [&](const Size& key) { multiplyPV(block * keys, key); });
      group_.barrier();
    });
    Values sums;
    for (const Value denominator : sums_) sums.push_back(b_.read(denominator));
    sums = group_.combine(Op::Add, sums, g_.across, 1);
    for (int row = 0, sum = 0; row < g_.rows; ++row) {
      const Value ofNone =
          b_.real(ir::AttentionView{node_}.kind() != ir::AttentionKind::Softmax || keyCount_ == 0 ? 0 : NAN);
      const Value norm = select(equal(b_.read(maxima_[row]), b_.real(-HUGE_VAL)), ofNone, b_.real(1) / sums[row]);
      for (const Run& run : features_) {
        std::vector<Cell> cells;
        cells.reserve(g_.width);
        for (int i = 0; i < g_.width; ++i) {
          cells.push_back({at(queries_.positions[row], run.positions[i]), b_.read(accumulators_[sum++]) * norm,
                           both(queries_.inside[row], run.inside[i])});
        }
        writeCells(b_, kernel_, cells);
      }
    }
  }

 private:
  bool isCausal() const { return ir::AttentionView{node_}.kind() == ir::AttentionKind::Causal; }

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

  Value read(ir::AttentionView::Operand operand, const Size& row, const Size& column) const {
    return elementOf(b_, kernel_, node_.operands[operand], at(row, column), {});
  }

  // The scaled, biased and masked scores of the thread's queries and keys, query by query.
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

  void multiplyQK(const Size& firstKey) {
    std::vector<Run> keys;
    keys.reserve(g_.keys);
    for (int k = 0; k < g_.keys; ++k) keys.push_back(runOf(b_, firstKey + own_[1] + k * g_.across, 1, keyCount_));
    const Values found = scores(keys);
    Values maxima;
    for (int row = 0; row < g_.rows; ++row) {
      maxima.push_back(b_.read(maxima_[row]));
      for (int k = 0; k < g_.keys; ++k) maxima[row] = compute(Op::Max, {maxima[row], found[row * g_.keys + k]});
    }
    maxima = group_.combine(Op::Max, maxima, g_.across, 1);
    for (int row = 0; row < g_.rows; ++row) {
      const Value origin = select(equal(maxima[row], b_.real(-HUGE_VAL)), b_.real(0), maxima[row]);
      const Value rescale = flushedExpOfNegative(b_.read(maxima_[row]) - origin);
      b_.assign(maxima_[row], maxima[row]);
      Value denominator = b_.read(sums_[row]) * rescale;
      for (int k = 0; k < g_.keys; ++k) {
        Value weight = flushedExpOfNegative(found[row * g_.keys + k] - origin);
        denominator = denominator + weight;
        if (ir::AttentionView{node_}.hasFactors())
          weight = weight * read(kFactors, queries_.positions[row], keys[k].positions[0]);
        store(b_, weights_, (own_[1] + k * g_.across) * pitch() + own_[0] * g_.rows + row, {}, weight);
      }
      b_.assign(sums_[row], denominator);
      const int each = g_.vectors * g_.width;
      for (const Value sum : std::span(accumulators_).subspan(row * each, each)) b_.assign(sum, b_.read(sum) * rescale);
    }
  }

  void multiplyPV(const Size& firstKey, const Size& key) {
    const Size position = b_.name(firstKey + key, keyCount_);
    for (int row = 0, sum = 0; row < g_.rows; ++row) {
      const Value weight = load(b_, weights_, key * pitch() + own_[0] * g_.rows + row, {});
      for (const Run& run : features_) {
        for (const Size& feature : run.positions) {
          b_.assign(accumulators_[sum], fma(weight, read(kValue, position, feature), b_.read(accumulators_[sum])));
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
  Values maxima_;
  Values sums_;
  Values accumulators_;
  std::vector<Run> features_;
};

void lowerAttention(Lowering& out) {
  const Schedule& s = out.schedule;
  const auto way = [&](int down, int across, int rows, int keys) {
    const Geometry geometry(out, down, across, rows, keys);
    out.add(down * across, product(geometry.groups), [&](Workgroup& group) { Attention(group, out, geometry).emit(); });
  };
  // Decoding has one query for each head.
  out.either(
      out.node().type.shape.end()[-2], kFewRows, [&] { way(1, s.team, 1, 1); },
      [&] { way(s.down, s.across, s.rows, s.vectors); });
}

constexpr std::array kRequired{&Schedule::down, &Schedule::across, &Schedule::rows, &Schedule::vectors,
                               &Schedule::team};

Schedule heuristic(const Site& site) {
  if (site.node().type.dtype != DType::F32) return {.down = 8, .across = 8, .rows = 1, .vectors = 1, .team = 16};
  if (site.machine.limits.processor != 0) return {.down = 4, .across = 4, .rows = 2, .vectors = 4, .team = 8};
  return {.down = 8, .across = 16, .rows = 4, .vectors = 2, .team = 64};
}

std::vector<Schedule> candidates(const Site& site, const Schedule& s, const ir::Search& search) {
  Neighbours near{s};
  const ir::Type& type = site.node().type;
  if (search.valueOf(type.shape[type.rank() - 2]) < kFewRows) {
    near.varyTeam();
  } else {
    near.vary({&Schedule::rows, &Schedule::vectors, &Schedule::across, &Schedule::down});
  }
  return near.found;
}

}  // namespace

extern constexpr KernelKind kAttention{[](const Site& site) { return site.node().op == Op::Attention; }, lowerAttention,
                                       kRequired, heuristic, candidates};

}  // namespace sol::gpu
