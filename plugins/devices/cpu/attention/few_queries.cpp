// Attention for a few queries, as in decoding. Memory bounds its speed, so the heads that share their keys go together,
// and vector lanes run along the features, where the keys and values lie.
//
//   for each head of keys, each part of them, and each tile of rows, which are the queries of the heads that share it
//     QK^T for a vector of keys at a time: a tree of shuffles adds up the lanes of each key's products
//     the softmax, with one lane for each key
//     PV, with each weight broadcast
//
// Codes with a scale for each key are only converted. Their scale goes to the key's score or weight.
#include "plugins/devices/cpu/attention/few_queries.h"

#include <cmath>

#include "ir/loop/series.h"
#include "plugins/devices/cpu/lowering/summation.h"
#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {
namespace {

using ir::AttentionView;
using Operand = AttentionView::Operand;
using enum AttentionView::Operand;

constexpr int64_t kWidestHead = 512;
constexpr int64_t kBlockKeys = 512;  // The keys in one partial sum. See summation.h.
constexpr int kBytesAhead = 2048;

const Shape& shapeOf(const Site& site, Operand operand) {
  return site.kernel[site.node().operands[operand]].type.shape;
}

// If so, elements with one address may have different scales.
bool repeatsCodes(const Kernel& kernel, NodeId id) {
  for (bool areCodes = false; kernel[id].op != Op::Input; id = kernel[id].operands[0]) {
    if (areCodes && kernel[id].op == Op::Broadcast) return true;
    areCodes = areCodes || kernel[id].op == Op::Dequantize;
  }
  return false;
}

// How many consecutive heads along the last leading dimension have the same keys and values.
int64_t sharingHeads(const Site& site) {
  const size_t rank = shapeOf(site, kKey).size();
  if (rank < 3 || !shapeOf(site, kKey)[rank - 3].isConstant()) return 1;
  const int64_t heads = shapeOf(site, kKey)[rank - 3].constant();
  const auto repeats = [&](Operand operand, int64_t count) {
    Shape at(rank);
    for (size_t axis = 0; axis < rank; ++axis)
      at[axis] = Size::index(static_cast<int>(axis), shapeOf(site, operand)[axis]);
    at[rank - 3] = Size::index(static_cast<int>(rank), heads / count) * count;
    const auto first = ir::loop::addressOf(site.kernel, site.node().operands[operand], at, true);
    for (int64_t i = 1; first && i < count; ++i) {
      at[rank - 3] = at[rank - 3] + 1;
      const auto other = ir::loop::addressOf(site.kernel, site.node().operands[operand], at, true);
      if (!other || other->offset != first->offset) return false;
    }
    return first && !repeatsCodes(site.kernel, site.node().operands[operand]);
  };
  for (int64_t count = std::min<int64_t>(heads, 64); count > 1; --count) {
    if (heads % count == 0 && repeats(kKey, count) && repeats(kValue, count)) return count;
  }
  return 1;
}

// Reads the keys or the values.
class Rows {
 public:
  Rows(Builder& b, const Site& site, Operand operand)
      : features(shapeOf(site, operand).back().constant()),
        b_(b),
        kernel_(site.kernel),
        id_(site.node().operands[operand]),
        lanes_(site.machine.isa.lanes),
        source_(id_) {
    while (kernel_[source_].family() == ir::Family::View) source_ = kernel_[source_].operands[0];
    const Node& source = kernel_[source_];
    if (source.op != Op::Dequantize) return;
    const Node& zero = kernel_[source.operands[2]];
    ir::loop::probe([&](Builder& trial) {
      Shape at(shapeOf(site, operand).size());
      at.back() = trial.consecutive(taskIndex(trial, INT32_MAX), features, lanes_);
      hasScales_ =
          zero.op == Op::Constant && zero.value == ir::Scalar() && ofSource(trial, 1, at, {lanes_}).lanes() == 1;
    });
  }

  int vectors() const { return static_cast<int>((features + lanes_ - 1) / lanes_); }

  // Without its row's scale. Lanes past the last feature are 0.
  Value vector(Shape at, const Size& key, const Size& first) const {
    at.insert(at.end(), {key, b_.consecutive(first, features, lanes_)});
    const Lanes live = features % lanes_ == 0 ? Lanes{lanes_} : Lanes{lanes_}.where(b_.less(at.back(), features));
    const Value x = hasScales_ ? ofSource(b_, 0, at, live) : elementOf(b_, kernel_, id_, at, live);
    return splat(live.fill(x, b_.real(0)), lanes_);
  }

  Value scaled(Value x, Shape at, const Size& keys, const Lanes& live) const {
    at.insert(at.end(), {keys, 0});
    return hasScales_ ? x * ofSource(b_, 1, at, live) : x;
  }

  // The row that lies some way after this key's.
  void prefetchAfter(Shape at, const Size& key) const {
    at.insert(at.end(), {key, 0});
    const auto own = ir::loop::addressOf(kernel_, id_, at, true);
    if (!own) return;
    const int64_t bytes = features * bytesOf(own->array.dtype);
    at[at.size() - 2] = key + std::max<int64_t>(kBytesAhead / bytes, 2 * int64_t{lanes_});
    const auto later = ir::loop::addressOf(kernel_, id_, at, true);
    for (int64_t i = 0; later && i < bytes; i += 64)
      prefetch(b_, later->array, later->offset + i / bytesOf(own->array.dtype));
  }

  const int64_t features;

 private:
  // One of the Dequantize's operands.
  Value ofSource(Builder& b, int operand, const Shape& at, const Lanes& live) const {
    return elementOf(b, kernel_, id_, at, live, [&](NodeId id, const Shape& own) -> std::optional<Value> {
      if (id != source_) return std::nullopt;
      return cast(elementOf(b, kernel_, kernel_[id].operands[operand], own, live), b.working());
    });
  }

  Builder& b_;
  const Kernel& kernel_;
  const NodeId id_;
  const int lanes_;
  NodeId source_;
  bool hasScales_ = false;
};

class FewQueries {
 public:
  FewQueries(Builder& b, const Site& site)
      : b_(b),
        site_(site),
        kernel_(site.kernel),
        node_(site.node()),
        keys_(b, site, kKey),
        values_(b, site, kValue),
        lanes_(site.machine.isa.lanes),
        sharing_(sharingHeads(site)),
        count_(shapeOf(site, kBias).back()),
        allRows_(*(shapeOf(site, kQuery).end() - 2) * sharing_),
        isPartial_(node_.op == Op::PartialAttention),
        pitch_(ceilDiv(isPartial_ ? AttentionView::kKeysOfPart : count_, lanes_) * lanes_) {
    const int64_t most = site.machine.isa.registers == 32 ? 4 : 2;
    const int64_t known = allRows_.isConstant() ? allRows_.constant() : sharing_ > 1 ? sharing_ : most;
    height_ = static_cast<int>(ir::ceilDiv(known, ir::ceilDiv(known, most)).constant());
  }

  Grid emit() {
    const Shape& shape = shapeOf(site_, kQuery);
    Shape units(shape.begin(), shape.end() - 2);
    if (sharing_ > 1) units.back() = units.back() / sharing_;
    units.insert(units.end(), {isPartial_ ? ceilDiv(count_, pitch_) : 1, ceilDiv(allRows_, height_)});
    const Size total = product(units);
    const Size work = product(std::span(units).first(units.size() - 2)) * units.back() * count_ *
                      (keys_.vectors() + values_.vectors()) * (height_ + 8);
    // Under a mask, some parts may have nothing to do. Idle threads then take the tasks of the others.
    const Size threads = threadsFor(site_.machine, work);
    const Size tasks =
        min(AttentionView{node_}.hasBounds() ? threads + min(threads - 1, 1) * threads * 3 : threads, total);
    const Size task = taskIndex(b_, tasks);
    const Size first = boundary(b_, task, tasks, total);
    b_.loop(first, boundary(b_, task + 1, tasks, total), 1, [&](const Size& unit) {
      Shape place = unflatten(unit, units);
      for (size_t i = 0; i < place.size(); ++i) place[i] = b_.name(place[i], units[i]);
      head_.assign(place.begin(), place.end() - 2);
      if (sharing_ > 1) head_.back() = head_.back() * sharing_;
      part_ = *(place.end() - 2);
      startTile(place.back());
      multiplyQK();
      multiplyPV(ir::mapped(ir::axesBetween(0, height_), [&](int row) { return exponentiate(row); }));
    });
    return {tasks, queryAt(height_, 0)};
  }

 private:
  // In scratch memory.
  Size scoreAt(int row, const Size& key) const { return pitch_ * row + key - begin_; }
  Size queryAt(int row, int vector) const { return pitch_ * height_ + (row * keys_.vectors() + vector) * lanes_; }

  Shape at(int row, const Shape& rest) const {
    Shape coordinates = rows_[row];
    coordinates.insert(coordinates.end(), rest.begin(), rest.end());
    return coordinates;
  }

  Value read(NodeId id, int row, const Size& column, const Lanes& lanes = {}) const {
    return elementOf(b_, kernel_, id, at(row, {column}), lanes);
  }

  // Rows past the end repeat the last.
  void startTile(const Size& tile) {
    rows_.clear();
    for (int i = 0; i < height_; ++i) {
      const Size own = tile * height_ + i;
      const Size row = allRows_ % height_ == 0 ? own : b_.name(min(own, allRows_ - 1), allRows_);
      rows_.push_back(head_);
      if (sharing_ > 1) rows_[i].back() = rows_[i].back() + b_.name(row % sharing_, sharing_);
      rows_[i].push_back(b_.name(row / sharing_, allRows_ / sharing_));
      for (int v = 0; v < keys_.vectors(); ++v) {
        withVector(b_, v * lanes_, keys_.features, lanes_, [&](const Size& feature, const Size&, const Lanes& live) {
          storeScratch(b_, queryAt(i, v),
                       splat(live.fill(read(node_.operands[kQuery], i, feature, live), b_.real(0)), lanes_));
        });
      }
    }
    begin_ = part_ * pitch_;
    end_ = b_.name(min(begin_ + pitch_, count_));
    const AttentionView view{node_};
    if (!view.hasBounds()) return;
    Value lowest = b_.lower(count_);
    Value highest = b_.lower(0);
    for (int i = 0; i < height_; ++i) {
      lowest = compute(Op::Min, {lowest, cast(read(view.firstKeys(), i, 0), DType::I64)});
      highest = compute(Op::Max, {highest, cast(read(view.endKeys(), i, 0), DType::I64)});
    }
    const Size skipped = b_.name(compute(Op::Max, {lowest, b_.lower(0)}), Size::symbol(-1)) / lanes_ * lanes_;
    begin_ = b_.name(max(begin_, skipped));
    end_ = b_.name(max(min(end_, b_.name(highest, Size::symbol(-1))), begin_));
  }

  // The body's lanes are those of the keys before the end.
  void forEachVectorOfKeys(const ir::loop::VectorBody& body) const {
    b_.loop(begin_, end_, lanes_, [&](const Size& first) {
      const Size keys = b_.consecutive(first, count_, lanes_);
      body(keys, first, {lanes_, b_.less(keys, end_)});
    });
  }

  // For each row, the products with the keys `first`, `first + stride`... Each key has `stride` lanes, still to be
  // added.
  std::vector<Value> products(const Size& first, int stride) const {
    std::vector<Value> sums(height_);
    if (stride < lanes_) {
      const std::vector<Value> even = products(first, 2 * stride);
      const std::vector<Value> odd = products(first + stride, 2 * stride);
      for (int i = 0; i < height_; ++i) sums[i] = zip(even[i], odd[i], 0) + zip(even[i], odd[i], 1);
      return sums;
    }
    const Size key = b_.name(min(first, end_ - 1), count_);
    keys_.prefetchAfter(head_, key);
    for (int v = 0; v < keys_.vectors(); ++v) {
      const Value features = keys_.vector(head_, key, v * lanes_);
      for (int i = 0; i < height_; ++i) {
        const Value query = loadScratch(b_, queryAt(i, v), lanes_);
        sums[i] = v == 0 ? features * query : fma(features, query, sums[i]);
      }
    }
    return sums;
  }

  void multiplyQK() const {
    const Value scale = elementOf(b_, kernel_, node_.operands[kScale], {}, {});
    forEachVectorOfKeys([&](const Size& keys, const Size& first, const Lanes& live) {
      const std::vector<Value> sums = products(first, 1);
      const Value factor = keys_.scaled(scale, head_, keys, live);
      for (int i = 0; i < height_; ++i) {
        const Value score = fma(sums[i], factor, read(node_.operands[kBias], i, keys, live));
        storeScratch(b_, scoreAt(i, first), live.fill(score, b_.real(-HUGE_VAL)));
      }
    });
  }

  // Replaces a row's scores by their weights, and returns what its sums are to be multiplied by.
  Value exponentiate(int row) const {
    const Value peak = b_.variable(splat(b_.real(-HUGE_VAL), lanes_));
    // This maximum skips a NaN, whose weight becomes NaN anyway.
    forEachVectorOfKeys([&](const Size&, const Size& first, const Lanes&) {
      const Value own = loadScratch(b_, scoreAt(row, first), lanes_);
      b_.assign(peak, select(less(b_.read(peak), own), own, b_.read(peak)));
    });
    const Value highest = horizontal(Op::Max, b_.read(peak));
    const Value seesNone = equal(highest, b_.real(-HUGE_VAL));
    const Value origin = select(seesNone, b_.real(0), highest);
    const Value sum = b_.variable(splat(b_.real(0), lanes_));
    forEachVectorOfKeys([&](const Size& keys, const Size& first, const Lanes& live) {
      Value weight = ir::loop::flushedExpOfNegative(loadScratch(b_, scoreAt(row, first), lanes_) - origin);
      b_.assign(sum, b_.read(sum) + weight);
      if (AttentionView{node_}.hasFactors()) weight = weight * read(node_.operands[kFactors], row, keys, live);
      storeScratch(b_, scoreAt(row, first), values_.scaled(weight, head_, keys, live));
    });
    const Value total = horizontal(Op::Add, b_.read(sum));
    if (!isPartial_) {
      const bool spoils = AttentionView{node_}.kind() == ir::AttentionKind::Softmax;
      return select(seesNone, b_.real(spoils ? NAN : 0), b_.real(1) / total);
    }
    writeResult(b_, kernel_, 1, at(row, {part_, 0}), {}, highest);
    writeResult(b_, kernel_, 2, at(row, {part_, 0}), {}, total);
    return b_.real(1);
  }

  void multiplyPV(const std::vector<Value>& norms) const {
    const int most = std::min(site_.machine.isa.registers / 2 / height_, 8);
    const auto vectors =
        static_cast<int>(ir::ceilDiv(values_.vectors(), ir::ceilDiv(values_.vectors(), most)).constant());
    for (int start = 0; start < values_.vectors(); start += vectors) {
      const int width = std::min(vectors, values_.vectors() - start);
      const auto partial = [&](const Size& skipped, const Size& count) {
        std::vector<Value> sums(static_cast<size_t>(height_) * width);
        for (Value& sum : sums) sum = b_.variable(splat(b_.real(0), lanes_));
        b_.loop(count, [&](const Size& step) {
          const Size key = b_.name(begin_ + skipped + step, count_);
          if (start == 0) values_.prefetchAfter(head_, key);
          const std::vector<Value> weights =
              ir::mapped(ir::axesBetween(0, height_), [&](int i) { return loadScratch(b_, scoreAt(i, key), 1); });
          for (int v = 0; v < width; ++v) {
            const Value features = values_.vector(head_, key, (start + v) * lanes_);
            for (int i = 0; i < height_; ++i)
              b_.assign(sums[i * width + v], fma(features, weights[i], b_.read(sums[i * width + v])));
          }
        });
        return ir::mapped(sums, [&](Value sum) { return b_.read(sum); });
      };
      const Size count = b_.name(end_ - begin_, pitch_ + 1);
      const std::vector<Value> sums = sumInBlocks(b_, height_ * width, lanes_, count, kBlockKeys, partial);
      for (int i = 0; i < std::ssize(sums); ++i) write(i / width, start + i % width, sums[i] * norms[i / width]);
    }
  }

  void write(int row, int vector, Value sum) const {
    withVector(b_, vector * lanes_, values_.features, lanes_, [&](const Size& feature, const Size&, const Lanes& live) {
      if (isPartial_) return writeResult(b_, kernel_, 0, at(row, {part_, feature}), live, sum);
      writeOutput(b_, kernel_, at(row, {feature}), live, sum);
    });
  }

  Builder& b_;
  const Site& site_;
  const Kernel& kernel_;
  const Node& node_;
  const Rows keys_;
  const Rows values_;
  const int lanes_;
  const int64_t sharing_;
  const Size count_;  // Of keys.
  const Size allRows_;
  const bool isPartial_;
  const Size pitch_;         // The most keys that a tile has, in whole vectors.
  int height_;               // The rows of a tile.
  Shape head_;               // The coordinates of the first of the heads that share the keys.
  std::vector<Shape> rows_;  // Those of each row's head and query.
  Size part_;
  Size begin_;
  Size end_;
};

}  // namespace

bool suitsFewQueries(const Site& site) {
  const int lanes = site.machine.isa.lanes;
  const auto liesAlongFeatures = [&](Operand operand) {
    const Size& features = shapeOf(site, operand).back();
    if (!features.isConstant() || features == 0 || features.constant() > kWidestHead) return false;
    const auto read = [&](Builder& trial) {
      Shape at(shapeOf(site, operand).size());
      at.back() = trial.consecutive(taskIndex(trial, INT32_MAX), features, lanes);
      elementOf(trial, site.kernel, site.node().operands[operand], at, {lanes});
    };
    return ir::loop::probe(read).irregular == 0;
  };
  const Shape& scores = shapeOf(site, kBias);
  return site.node().op == Op::Attention && AttentionView{site.node()}.kind() != ir::AttentionKind::Causal &&
         provablyLess(0, product(scores)) && liesAlongFeatures(kKey) && liesAlongFeatures(kValue);
}

Grid lowerFewQueries(Builder& b, const Site& site) { return FewQueries(b, site).emit(); }

extern constexpr KernelKind kPartialAttention{
    [](const Site& site) { return site.node().op == Op::PartialAttention; },
    [](Builder& b, const Site& site, const Schedule&) { return lowerFewQueries(b, site); }};

}  // namespace sol::cpu
