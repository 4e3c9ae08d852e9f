// Reductions, softmax and normalization. A row is all the elements that one reduction combines, and tasks divide the
// rows. Vector lanes run along a row or across several, whichever reads better. A softmax makes three passes over a
// row, for its maximum, its sum and its result, and so does a normalization, for its mean, its variance and its result.
#include <algorithm>

#include "ir/library/layers.h"
#include "ir/loop/math.h"
#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {
namespace {

// Long sums are made of partial sums of this many steps, to keep the rounding error small. Those of float32 are added
// in float64.
constexpr int64_t kPartialSteps = 128;

// The row, or the vector of rows, at one position of a sweep.
class Row {
 public:
  Row(Builder& b, const Sweep& along, Shape coordinates, Lanes across)
      : b_(b), along_(along), coordinates_(std::move(coordinates)), across_(across) {}

  // `slot` is where an element may be kept in scratch memory.
  using Visit = std::function<void(const Shape& coordinates, const Lanes& lanes, const Size& slot)>;
  using Term = std::function<Value(const Shape& coordinates, const Lanes& lanes, const Size& slot)>;

  int lanes() const { return along_.lanes * across_.count; }
  Size length() const { return product(pick(along_.shape, along_.inner)); }

  Value first(const Kernel& kernel, NodeId node) const {
    const Lanes active = provablyLess(0, length()) ? across_ : across_.where(b_.less(0, length()));
    return elementOf(b_, kernel, node, coordinates_, active);
  }

  void visit(const Visit& body) const { visit(0, length(), body); }

  Value fold(Op op, DType dtype, const Term& term) const {
    const Value neutral = splat(b_.constant(dtype, identityOf(op, dtype)), lanes());
    const int64_t chunk = kPartialSteps * along_.lanes;
    const bool widens = op == Op::Add && dtype == DType::F32 && !provablyLess(length(), chunk + 1);
    const Value total = b_.variable(cast(neutral, widens ? DType::F64 : dtype));
    b_.loop(0, length(), chunk, [&](const Size& begin) {
      const Value partial = b_.variable(neutral);
      visit(begin, min(begin + chunk, length()), [&](const Shape& at, const Lanes& active, const Size& slot) {
        const Value next = active.fill(term(at, active, slot), neutral);
        b_.assign(partial, compute(op, {b_.read(partial), next}));
      });
      b_.assign(total, compute(op, {b_.read(total), cast(b_.read(partial), total.dtype())}));
    });
    const Value whole = cast(b_.read(total), dtype);
    return along_.lanes > 1 ? horizontal(op, whole) : whole;
  }

  Value keep(const Size& slot, Value value) const {
    storeScratch(b_, slot, splat(value, lanes()));
    return value;
  }
  Value kept(const Size& slot) const { return loadScratch(b_, slot, lanes()); }

 private:
  void visit(const Size& begin, const Size& end, const Visit& body) const {
    forEachVector(b_, begin, end, length(), along_.lanes, [&](const Size& index, const Size& first, const Lanes& own) {
      Shape coordinates = coordinates_;
      place(coordinates, along_.shape, along_.inner, index);
      body(coordinates, along_.lanes > 1 ? own : across_, first * across_.count);
    });
  }

  Builder& b_;
  const Sweep& along_;
  Shape coordinates_;
  Lanes across_;
};

void softmax(Builder& b, const Kernel& kernel, const Node& node, const Row& row) {
  const Value peak = row.fold(Op::Max, b.working(), [&](const Shape& at, const Lanes& lanes, const Size& slot) {
    return row.keep(slot, elementOf(b, kernel, node.operands[0], at, lanes));
  });
  const Value sum = row.fold(Op::Add, b.working(), [&](const Shape&, const Lanes&, const Size& slot) {
    return row.keep(slot, ir::loop::elementwise(Op::Exp, {row.kept(slot) - peak}));
  });
  row.visit([&](const Shape& at, const Lanes& lanes, const Size& slot) {
    writeOutput(b, kernel, at, lanes, row.kept(slot) * (b.real(1) / sum));
  });
}

// Data far from zero must not cancel, and a constant row must give zeros even with a tiny epsilon. So all is relative
// to the row's first element, and the variance is taken around the mean in a pass of its own.
void normalize(Builder& b, const Kernel& kernel, const Node& node, const Row& row) {
  const Value count = cast(b.lower(row.length()), b.working());
  const Value origin = row.first(kernel, node.operands[0]);
  const Value sum = row.fold(Op::Add, b.working(), [&](const Shape& at, const Lanes& lanes, const Size& slot) {
    return row.keep(slot, elementOf(b, kernel, node.operands[0], at, lanes) - origin);
  });
  const auto centred = [&](const Size& slot) { return row.kept(slot) - sum / count; };
  const Value isFar = less(b.real(ir::kFarMean), compute(Op::Abs, {sum / count}));
  const Value shrink = select(isFar, b.real(ir::kScaleOfFarRows), b.real(1));
  const Value squares = row.fold(Op::Add, b.working(), [&](const Shape&, const Lanes&, const Size& slot) {
    const Value x = centred(slot) * shrink;
    return x * x;
  });
  const Value epsilon = elementOf(b, kernel, node.operands[1], {}, {});
  const Value scale = shrink / compute(Op::Sqrt, {squares / count + epsilon * shrink * shrink});
  row.visit([&](const Shape& at, const Lanes& lanes, const Size& slot) {
    writeOutput(b, kernel, at, lanes, centred(slot) * scale);
  });
}

Grid lowerRows(Builder& b, const Site& site, const Schedule& /*schedule*/) {
  const Kernel& kernel = site.kernel;
  const Node& node = site.node();
  const Shape& shape = kernel[node.operands[0]].type.shape;
  Axes kept;
  Axes reduced;
  for (const int axis : kernel.outputs().front().order) {
    Axes& axes = std::ranges::count(node.attributes, Size(axis)) > 0 ? reduced : kept;
    axes.push_back(axis);
  }

  const int lanes = site.machine.isa.lanes;
  const auto price = [&](const Sweep& sweep) {
    const auto read = [&](Builder& trial) {
      sweep.sample(trial,
                   [&](const Shape& at, const Lanes& all) { elementOf(trial, kernel, node.operands[0], at, all); });
    };
    return ir::loop::probe(read).total() * sweep.waste();
  };
  Sweep along{shape, kept, reduced, lanes};
  Sweep across{shape, kept, {}, 1};
  double lowest = price(along);
  for (auto cut = kept.begin(); cut != kept.end(); ++cut) {
    Sweep trial{shape, reduced, {cut, kept.end()}, lanes};
    trial.outer.insert(trial.outer.end(), kept.begin(), cut);
    if (const double cost = price(trial); cost < lowest) {
      lowest = cost;
      along.lanes = 1;
      across = {shape, {kept.begin(), cut}, trial.inner, lanes};
    }
  }

  const Size length = product(pick(shape, reduced));
  const bool composite = infoOf(node.op).isComposite();
  const Size weight = ceilDiv(length, along.lanes) * (composite ? 16 : 4);
  const Size tasks = across.emit(b, site.machine, weight, [&](const Shape& coordinates, const Lanes& active) {
    const Row row(b, along, coordinates, active);
    if (node.op == Op::Softmax) return softmax(b, kernel, node, row);
    if (node.op == Op::Normalize) return normalize(b, kernel, node, row);
    const auto term = [&](const Shape& at, const Lanes& own, const Size&) {
      return elementOf(b, kernel, node.operands[0], at, own);
    };
    writeOutput(b, kernel, coordinates, active, row.fold(combinerOf(node.op), node.type.dtype, term));
  });
  return {tasks, composite ? length * across.lanes + lanes : 0};
}

}  // namespace

extern constexpr KernelKind kRows{[](const Site& site) { return site.node().family() == ir::Family::Reduction; },
                                  lowerRows};

}  // namespace sol::cpu
