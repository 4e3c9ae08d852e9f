// Lanes run over the queries, so the softmax needs no horizontal step, and keys and values are read in place. Only the
// scores of one panel of queries exist at a time.
#include <cmath>

#include "ir/kernel/math.h"
#include "plugins/devices/cpu/tile.h"

namespace sol::cpu {
namespace {

enum Operand : uint8_t { kQuery, kKey, kValue, kScale, kBias };

// One head's work on one panel of queries.
class Panel {
 public:
  Panel(Builder& b, const Kernel& kernel, const Node& node, int lanes, const Schedule& schedule)
      : b_(b),
        kernel_(kernel),
        node_(node),
        schedule_(schedule),
        lanes_(lanes),
        width_(lanes * schedule.vectors),
        queries_(sizeOf(kQuery, 2)),
        keys_(sizeOf(kKey, 2)),
        scores_(sizeOf(kQuery, 1) * width_),
        sums_(scores_ + (keys_ + schedule.rows) * width_),
        norms_(sums_ + schedule.rows * width_) {}

  Size count() const { return ceilDiv(queries_, width_); }
  Size work() const { return keys_ * (sizeOf(kKey, 1) + sizeOf(kValue, 1)) * schedule_.vectors; }
  Size scratchFloats() const { return norms_ + width_; }

  void emit(const Shape& head, const Size& panel) {
    head_ = head;
    first_ = b_.name(panel * width_);
    packQueries();
    b_.loop(0, keys_, schedule_.rows, [&](const Size& key) {
      const Shape rows = tileRows(b_, key, schedule_.rows, keys_);
      multiply(sizeOf(kKey, 1), 0, scores_ + key * width_,
               [&](int row, const Size& step, const Shape&) { return read(kKey, rows[row], step); });
    });
    forEachQuery([&](const Size& query, const Size& column, const Lanes& lanes) { softmax(query, column, lanes); });
    const Size features = sizeOf(kValue, 1);
    b_.loop(0, features, schedule_.rows, [&](const Size& feature) {
      const Shape rows = tileRows(b_, feature, schedule_.rows, features);
      multiply(keys_, scores_, sums_,
               [&](int row, const Size& step, const Shape&) { return read(kValue, step, rows[row]); });
      forEachQuery([&](const Size& query, const Size& column, const Lanes& lanes) {
        b_.loop(b_.name(min(features - feature, schedule_.rows)), [&](const Size& row) {
          const Value sum = loadScratch(b_, sums_ + row * width_ + column, lanes_);
          writeOutput(b_, kernel_, at(query, feature + row), lanes, sum * loadScratch(b_, norms_ + column, lanes_));
        });
      });
    });
  }

 private:
  Size sizeOf(Operand operand, int fromEnd) const {
    return *(kernel_[node_.operands[operand]].type.shape.end() - fromEnd);
  }

  Shape at(const Size& row, const Size& column) const {
    Shape coordinates = head_;
    coordinates.insert(coordinates.end(), {row, column});
    return coordinates;
  }

  Value read(Operand operand, const Size& row, const Size& column, const Lanes& lanes = {}) const {
    return elementOf(b_, kernel_, node_.operands[operand], at(row, column), lanes);
  }

  // The body's second argument is the vector's column in the panel.
  void forEachQuery(const ir::loop::VectorBody& body) const {
    const Size end = queries_ % width_ == 0 ? first_ + width_ : b_.name(min(first_ + width_, queries_));
    forEachVector(b_, first_, end, queries_, lanes_, [&](const Size& query, const Size& first, const Lanes& lanes) {
      body(query, first - first_, lanes);
    });
  }

  void packQueries() const {
    const Size features = sizeOf(kQuery, 1);
    if (queries_ % width_ != 0) {  // Leftovers in the unused columns could be subnormal, which is slow.
      b_.loop(0, features * width_, lanes_, [&](const Size& i) { storeScratch(b_, i, splat(b_.real(0), lanes_)); });
    }
    forEachQuery([&](const Size& query, const Size& column, const Lanes& lanes) {
      b_.loop(features, [&](const Size& feature) {
        storeScratch(b_, feature * width_ + column, splat(read(kQuery, query, feature, lanes), lanes_));
      });
    });
  }

  void multiply(const Size& steps, const Size& panel, const Size& result, decltype(Tile::scalar) scalar) const {
    Tile{schedule_.rows, schedule_.vectors, lanes_, steps, {}, panel, result, width_, std::move(scalar)}.emit(b_);
  }

  // Leaves the weights unnormalised, and the factor that normalises them in `norms_`.
  void softmax(const Size& query, const Size& column, const Lanes& lanes) const {
    const Value scale = elementOf(b_, kernel_, node_.operands[kScale], {}, {});
    const Value peak = b_.variable(splat(b_.real(-HUGE_VAL), lanes_));
    b_.loop(keys_, [&](const Size& key) {
      const Size slot = scores_ + key * width_ + column;
      const Value score = fma(loadScratch(b_, slot, lanes_), scale, read(kBias, query, key, lanes));
      storeScratch(b_, slot, score);
      b_.assign(peak, compute(Op::Max, {b_.read(peak), score}));
    });
    const Value highest = b_.read(peak);
    const Value allMasked = compute(Op::Equal, {highest, b_.real(-HUGE_VAL)});
    const Value origin = select(allMasked, b_.real(0), highest);
    const Value sum = b_.variable(splat(b_.real(0), lanes_));
    b_.loop(keys_, [&](const Size& key) {
      const Size slot = scores_ + key * width_ + column;
      const Value weight = ir::loop::elementwise(Op::Exp, {loadScratch(b_, slot, lanes_) - origin});
      storeScratch(b_, slot, weight);
      b_.assign(sum, b_.read(sum) + weight);
    });
    storeScratch(b_, norms_ + column, select(allMasked, b_.real(0), b_.real(1) / b_.read(sum)));
  }

  Builder& b_;
  const Kernel& kernel_;
  const Node& node_;
  const Schedule& schedule_;
  const int lanes_;
  const int width_;
  const Size queries_;
  const Size keys_;
  // Offsets in scratch memory, after the packed queries.
  const Size scores_;
  const Size sums_;
  const Size norms_;
  Shape head_;
  Size first_;
};

}  // namespace

Grid lowerAttention(Builder& b, const Kernel& kernel, NodeId anchor, const Machine& machine, const Schedule& schedule) {
  const Node& node = kernel[anchor];
  Panel panel(b, kernel, node, machine.isa.lanes, schedule);
  Shape units(node.type.shape.begin(), node.type.shape.end() - 2);
  units.push_back(panel.count());
  const Size total = product(units);
  const Size tasks = min(threadsFor(machine, total * panel.work()), total);
  const Size task = taskIndex(b, tasks);
  const Size begin = boundary(b, task, tasks, total);
  b.loop(begin, boundary(b, task + 1, tasks, total), 1, [&](const Size& unit) {
    Shape at = unflatten(unit, units);
    for (size_t i = 0; i < at.size(); ++i) at[i] = b.name(at[i], units[i]);
    panel.emit({at.begin(), at.end() - 1}, at.back());
  });
  return {tasks, panel.scratchFloats()};
}

}  // namespace sol::cpu
