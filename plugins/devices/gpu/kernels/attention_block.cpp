#include <cmath>

#include "plugins/devices/gpu/kernels/attention.h"

namespace sol::gpu {
namespace {

using enum ir::AttentionView::Operand;

// A thread sums no more features than this for each row. Wider results take several workgroups.
constexpr int kMostFeatures = 16;

}  // namespace

AttentionGeometry::AttentionGeometry(Shape shape, int down, int across, int rows, int others)
    : shape(std::move(shape)), down(down), across(across), rows(rows), others(others), groups(this->shape) {
  const Size& features = this->shape.back();
  const int64_t each = features.isConstant() ? ceilDiv(features, across).constant() : 4;
  width = features % 4 == 0 && each >= 4 ? 4 : 1;
  vectors = static_cast<int>((std::clamp<int64_t>(each, 1, kMostFeatures) + width - 1) / width);
  groups.end()[-2] = ceilDiv(groups.end()[-2], down * rows);
  groups.back() = ceilDiv(features, across * vectors * width);
}

AttentionBlock::AttentionBlock(Workgroup& group, const Lowering& out, const AttentionGeometry& geometry, bool ownsKeys)
    : group(group),
      b(group.b),
      kernel(out.kernel),
      node(out.node()),
      view{node},
      g(geometry),
      ownsKeys_(ownsKeys),
      queryCount_(kernel[node.operands[kQuery]].type.shape.end()[-2]),
      keyCount_(kernel[node.operands[kKey]].type.shape.end()[-2]),
      otherCount_(ownsKeys ? queryCount_ : keyCount_),
      block_(place(b, group.number, g.groups)),
      thread_(place(b, group.thread, {g.down, g.across})),
      rows_(runOf(b, block_.end()[-2] * g.down + thread_[0], g.rows, g.shape.end()[-2])),
      weights_(group.shared(b.working(), int64_t{g.across} * g.others * pitch())),
      sums_(variables(g.rows * g.vectors * g.width, 0)) {
  for (int v = 0; v < g.vectors; ++v)
    features_.push_back(runOf(b, (block_.back() * g.vectors + v) * g.across + thread_[1], g.width, g.shape.back()));
}

Values AttentionBlock::variables(int count, double value) const {
  Values made;
  while (std::ssize(made) < count) made.push_back(b.variable(b.real(value)));
  return made;
}

Shape AttentionBlock::at(const Size& row, const Size& column) const {
  Shape coordinates = block_;
  coordinates.end()[-2] = row;
  coordinates.back() = column;
  return coordinates;
}

Value AttentionBlock::read(Operand operand, const Size& row, const Size& column) const {
  return elementOf(b, kernel, node.operands[operand], at(row, column), {});
}

std::pair<Size, Size> AttentionBlock::pairAt(int cell, const std::vector<Run>& others) const {
  const Size& own = rows_.positions[cell / g.others];
  const Size& other = others[cell % g.others].positions[0];
  return ownsKeys_ ? std::pair(other, own) : std::pair(own, other);
}

Values AttentionBlock::dots(Operand ofQueries, Operand ofKeys, const std::vector<Run>& others) const {
  const Values found = variables(g.rows * g.others, 0);
  const Size& depth = kernel[node.operands[ofKeys]].type.shape.back();
  const int unroll = depth % 4 == 0 ? 4 : 1;
  b.loop(depth / unroll, [&](const Size& turn) {
    for (int i = 0; i < unroll * std::ssize(found); ++i) {
      const Size step = turn * unroll + i % unroll;
      const int cell = i / unroll;
      const auto [query, key] = pairAt(cell, others);
      b.assign(found[cell], fma(read(ofQueries, query, step), read(ofKeys, key, step), b.read(found[cell])));
    }
  });
  return ir::mapped(found, [&](Value variable) { return b.read(variable); });
}

Values AttentionBlock::scores(const std::vector<Run>& others) const {
  Values found = dots(kQuery, kKey, others);
  const Value factor = scale();
  for (int cell = 0; cell < std::ssize(found); ++cell) {
    const auto [query, key] = pairAt(cell, others);
    const Value score = fma(found[cell], factor, read(kBias, query, key));
    Condition inside = others[cell % g.others].inside.front();
    if (view.kind() == ir::AttentionKind::Causal) inside = both(inside, b.less(key, query + 1));
    found[cell] = inside ? select(*inside, score, b.real(-HUGE_VAL)) : score;
  }
  return found;
}

std::pair<Size, Size> AttentionBlock::keysSeenBy(const Size& first, int count) const {
  const Size end = view.kind() == ir::AttentionKind::Causal ? b.name(min(first + count, keyCount_)) : keyCount_;
  if (!view.hasBounds()) return {0, end};
  const Value lowest = b.variable(b.lower(keyCount_));
  const Value highest = b.variable(b.lower(0));
  b.loop(first, b.name(min(first + count, queryCount_)), 1, [&](const Size& query) {
    const auto bound = [&](NodeId id) { return cast(elementOf(b, kernel, id, at(query, 0), {}), lowest.dtype()); };
    b.assign(lowest, compute(Op::Min, {b.read(lowest), bound(view.firstKeys())}));
    b.assign(highest, compute(Op::Max, {b.read(highest), bound(view.endKeys())}));
  });
  return {b.name(compute(Op::Max, {b.read(lowest), b.lower(0)}), Size::symbol(-1)),
          b.name(min(end, b.name(b.read(highest), Size::symbol(-1))))};
}

void AttentionBlock::addBlock(Operand summed, const Weigh& weigh, const Size& first, const Size& end) {
  std::vector<Run> others;
  others.reserve(g.others);
  for (int k = 0; k < g.others; ++k) others.push_back(runOf(b, first + thread_[1] + k * g.across, 1, otherCount_));
  for (int cell = 0; const Value weight : weigh(others)) {
    const Size other = thread_[1] + cell % g.others * g.across;
    store(b, weights_, other * pitch() + thread_[0] * g.rows + cell / g.others, {}, weight);
    ++cell;
  }
  group.barrier();
  b.loop(b.name(min(end - first, g.across * g.others)), [&](const Size& other) {
    const Size position = b.name(first + other, otherCount_);
    for (int row = 0, sum = 0; row < g.rows; ++row) {
      const Value weight = load(b, weights_, other * pitch() + thread_[0] * g.rows + row, {});
      for (const Run& run : features_) {
        for (const Size& feature : run.positions) {
          b.assign(sums_[sum], fma(weight, read(summed, position, feature), b.read(sums_[sum])));
          ++sum;
        }
      }
    }
  });
  group.barrier();
}

void AttentionBlock::sweep(Operand summed, const Weigh& weigh) {
  const int owned = g.down * g.rows;
  const int each = g.across * g.others;
  const Size firstOwn = block_.end()[-2] * owned;
  if (!ownsKeys_) {
    const auto [begin, end] = keysSeenBy(firstOwn, owned);
    b.loop(begin == 0 ? begin : b.name(begin / each), ceilDiv(end, each), 1,
           [&, end = end](const Size& block) { addBlock(summed, weigh, block * each, end); });
    return;
  }
  const Size firstBlock = view.kind() == ir::AttentionKind::Causal ? b.name(firstOwn / each) : 0;
  b.loop(firstBlock, ceilDiv(queryCount_, each), 1, [&](const Size& block) {
    Condition isSeen;
    if (view.hasBounds()) {
      const auto [begin, end] = keysSeenBy(block * each, each);
      isSeen = b.less(begin, firstOwn + owned) & b.less(firstOwn, end);
    }
    when(b, isSeen, [&] { addBlock(summed, weigh, block * each, queryCount_); });
  });
}

void AttentionBlock::rescale(int row, Value factor) const {
  const int each = g.vectors * g.width;
  for (const Value sum : std::span(sums_).subspan(row * each, each)) b.assign(sum, b.read(sum) * factor);
}

void AttentionBlock::write(int result, int row, Value factor) const {
  int sum = row * g.vectors * g.width;
  for (const Run& run : features_) {
    std::vector<Cell> cells;
    cells.reserve(g.width);
    for (int i = 0; i < g.width; ++i) {
      cells.push_back({at(rows_.positions[row], run.positions[i]), b.read(sums_[sum++]) * factor,
                       both(rows_.inside[row], run.inside[i])});
    }
    if (!node.isTuple()) {
      writeCells(b, kernel, cells);
      continue;
    }
    storeCells(b, cells, [&](const Cell& cell) {
      return Stores{{ir::loop::outputAddress(kernel, cell.at, result), cell.anchor.value_or(factor)}};
    });
  }
}

void AttentionBlock::writeStatistic(int result, int row, Value value) const {
  const Condition leads = both(rows_.inside[row], below(b, block_.back() + thread_[1], 1));
  when(b, leads, [&] { writeResult(b, kernel, result, at(rows_.positions[row], 0), {}, value); });
}

void addAttentionProgram(Lowering& out, int result, bool ownsKeys, const std::function<void(AttentionBlock&)>& emit) {
  const Schedule& s = out.schedule;
  const Shape& shape = out.kernel[out.kernel.outputs()[result].node].type.shape;
  const auto way = [&](int down, int across, int rows, int others) {
    const AttentionGeometry geometry(shape, down, across, rows, others);
    out.add(down * across, product(geometry.groups), [&](Workgroup& group) {
      AttentionBlock block(group, out, geometry, ownsKeys);
      emit(block);
    });
  };
  // Decoding has one query for each head.
  out.either(
      shape.end()[-2], kFewRows, [&] { way(1, s.team, 1, 1); }, [&] { way(s.down, s.across, s.rows, s.vectors); });
}

}  // namespace sol::gpu
