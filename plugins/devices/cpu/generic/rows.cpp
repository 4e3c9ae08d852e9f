// Reductions, softmax, normalization and the Hadamard transform. A row is all the elements that one reduction combines,
// and tasks divide the rows. Vector lanes run along a row or across several, whichever reads better. A softmax makes
// three passes over a row, for its maximum, its sum and its result, and so does a normalization, for its mean, its
// variance and its result.
//
// A kernel may have several reductions of the same rows. They take their turns on one row while it is in the cache, and
// a last pass writes the outputs.
#include <algorithm>
#include <cmath>
#include <utility>

#include "ir/library/layers.h"
#include "ir/loop/math.h"
#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {
namespace {

// Long sums are made of partial sums of this many steps, to keep the rounding error small. Those of float32 are added
// in float64.
constexpr int64_t kPartialSteps = 128;
// An operand that is needed again is kept in scratch memory if its row has at most this many elements.
constexpr int64_t kLongestKeptRow = 16384;

// The row, or the vector of rows, at one position of a sweep. It has a piece for each position along `along.outer`.
class Row {
 public:
  Row(Builder& b, const Sweep& along, Shape coordinates, Lanes across)
      : b_(b), along_(along), coordinates_(std::move(coordinates)), across_(across) {}

  // `slot` is where an element may be kept in scratch memory.
  using Visit = std::function<void(const Shape& coordinates, const Lanes& lanes, const Size& slot)>;
  using Term = std::function<Value(const Shape& coordinates, const Lanes& lanes, const Size& slot)>;

  int lanes() const { return along_.lanes * across_.count; }
  Size length() const { return pieces() * pieceLength(); }

  // The scratch memory that one value for each element takes.
  Size slots() const { return pieces() * slotsOfPiece(); }

  // The term of the row's first element.
  Value first(const Term& term) const {
    const Lanes active = provablyLess(0, length()) ? across_ : across_.where(b_.less(0, length()));
    return term(coordinates_, active, 0);
  }

  void visit(const Visit& body) const {
    b_.loop(pieces(), [&](const Size& piece) { visit(piece, 0, pieceLength(), body); });
  }

  Value fold(Op op, DType dtype, const Term& term) const {
    if (isFloat(dtype) && (op == Op::Max || op == Op::Min)) return extreme(op, dtype, term);
    const Value neutral = splat(b_.constant(dtype, identityOf(op, dtype)), lanes());
    const int64_t chunk = kPartialSteps * along_.lanes;
    const bool widens = op == Op::Add && dtype == DType::F32 && !provablyLess(length(), chunk + 1);
    const Value total = b_.variable(cast(neutral, widens ? DType::F64 : dtype));
    const auto add = [&](const Size& piece, const Size& begin) {
      const Value partial = b_.variable(neutral);
      visit(piece, begin, min(begin + chunk, pieceLength()),
            [&](const Shape& at, const Lanes& active, const Size& slot) {
              const Value next = active.fill(term(at, active, slot), neutral);
              b_.assign(partial, compute(op, {b_.read(partial), next}));
            });
      b_.assign(total, compute(op, {b_.read(total), cast(b_.read(partial), total.dtype())}));
    };
    b_.loop(pieces(), [&](const Size& piece) { b_.loop(0, pieceLength(), chunk, std::bind_front(add, piece)); });
    const Value whole = cast(b_.read(total), dtype);
    return along_.lanes > 1 ? horizontal(op, whole) : whole;
  }

  Value keep(const Size& slot, Value value) const {
    storeScratch(b_, slot, splat(value, lanes()));
    return value;
  }
  Value kept(const Size& slot, int count) const { return loadScratch(b_, slot, count); }

  // The unscaled Hadamard transform of the values that are kept from `start` on, with lanes along the row. Each round
  // adds and subtracts the two halves and interleaves the results, so all rounds are the same (Pease, 1968).
  void transform(const Size& start) const {
    const int64_t count = length().constant();
    const int together = count % (2 * int64_t{along_.lanes}) == 0 ? along_.lanes : 1;
    std::vector<Value> values;
    values.reserve(count / together);
    for (int i = 0; i < count / together; ++i) values.push_back(kept(start + i * together, together));
    for (int64_t done = 1; done < count; done *= 2) {
      std::vector<Value> next;
      for (size_t i = 0, half = values.size() / 2; i < half; ++i) {
        const Value sum = values[i] + values[half + i];
        const Value difference = values[i] - values[half + i];
        next.push_back(together > 1 ? zip(sum, difference, 0) : sum);
        next.push_back(together > 1 ? zip(sum, difference, 1) : difference);
      }
      values = std::move(next);
    }
    for (int i = 0; i < std::ssize(values); ++i) storeScratch(b_, start + i * together, values[i]);
  }

 private:
  // NaN is tracked apart, which leaves a single instruction between one step and the next.
  Value extreme(Op op, DType dtype, const Term& term) const {
    const Value neutral = splat(b_.constant(dtype, identityOf(op, dtype)), lanes());
    const Value best = b_.variable(neutral);
    const Value unordered = b_.variable(neutral);
    visit([&](const Shape& at, const Lanes& active, const Size& slot) {
      const Value next = active.fill(term(at, active, slot), neutral);
      const Value before = b_.read(best);
      b_.assign(best, select(op == Op::Max ? less(before, next) : less(next, before), next, before));
      b_.assign(unordered, select(equal(next, next), b_.read(unordered), next));
    });
    const Value whole = compute(op, {b_.read(best), b_.read(unordered)});
    return along_.lanes > 1 ? horizontal(op, whole) : whole;
  }

  Size pieces() const { return product(pick(along_.shape, along_.outer)); }
  Size pieceLength() const { return product(pick(along_.shape, along_.inner)); }
  Size slotsOfPiece() const { return ceilDiv(pieceLength(), along_.lanes) * lanes(); }

  void visit(const Size& piece, const Size& begin, const Size& end, const Visit& body) const {
    Shape coordinates = coordinates_;
    place(coordinates, along_.shape, along_.outer, piece);
    forEachVector(b_, begin, end, pieceLength(), along_.lanes,
                  [&](const Size& index, const Size& first, const Lanes& own) {
                    place(coordinates, along_.shape, along_.inner, index);
                    body(coordinates, along_.lanes > 1 ? own : across_, piece * slotsOfPiece() + first * across_.count);
                  });
  }

  Builder& b_;
  const Sweep& along_;
  Shape coordinates_;
  Lanes across_;
};

// Computes a kernel's reductions on one row, in their order, and remembers what later ones and the outputs can reuse.
class Reductions {
 public:
  Reductions(Builder& b, const Kernel& kernel, const Row& row) : b_(b), kernel_(kernel), row_(row) {
    const std::vector<int> uses = useCounts(kernel);
    for (NodeId id = 0; id < kernel.size(); ++id) {
      const Node& node = kernel[id];
      if (node.op == Op::Softmax) {
        softmax(id);
      } else if (node.op == Op::Normalize) {
        normalize(id);
      } else if (node.op == Op::Hadamard) {
        hadamard(id);
      } else if (node.family() == ir::Family::Reduction) {
        reduce(id, uses[node.operands[0]] > 1);
      }
    }
  }

  // For the elements at `slot`, which have these coordinates and `count` lanes. A gather or a view may ask for others
  // of an operand that is kept, which are then computed again.
  ir::loop::Given given(const Shape& at, const Size& slot, int count) const {
    return [=, this](NodeId id, const Shape& wanted) -> std::optional<Value> {
      const auto found = known_.find(id);
      if (found == known_.end() || (!isAnchor(kernel_[id]) && wanted != at)) return std::nullopt;
      return found->second(slot, count);
    };
  }
  const Size& scratch() const { return scratch_; }

 private:
  Row::Term operandOf(NodeId id) const {
    return [=, this](const Shape& at, const Lanes& lanes, const Size& slot) {
      return elementOf(b_, kernel_, kernel_[id].operands[0], at, lanes, given(at, slot, lanes.count));
    };
  }

  // Where a value for each of the row's elements can be kept.
  Size reserve() { return std::exchange(scratch_, scratch_ + row_.slots()); }

  void reduce(NodeId id, bool isOperandReused) {
    const Node& node = kernel_[id];
    const NodeId operand = node.operands[0];
    const bool keeps = isOperandReused && kernel_[operand].family() == ir::Family::Elementwise &&
                       !known_.contains(operand) && node.type.dtype == b_.working() && isFloat(node.type.dtype) &&
                       row_.length().nominal() <= kLongestKeptRow;
    const Size start = keeps ? reserve() : 0;
    const Row::Term term = operandOf(id);
    const Value total =
        row_.fold(combinerOf(node.op), node.type.dtype, [&](const Shape& at, const Lanes& lanes, const Size& slot) {
          return keeps ? row_.keep(start + slot, term(at, lanes, slot)) : term(at, lanes, slot);
        });
    known_[id] = [=](const Size&, int) { return total; };
    if (keeps) known_[operand] = [=, this](const Size& slot, int count) { return row_.kept(start + slot, count); };
  }

  void softmax(NodeId id) {
    const Size start = reserve();
    const Value peak = row_.fold(Op::Max, b_.working(), [&](const Shape& at, const Lanes& lanes, const Size& slot) {
      return row_.keep(start + slot, operandOf(id)(at, lanes, slot));
    });
    const Value sum = row_.fold(Op::Add, b_.working(), [&](const Shape&, const Lanes& lanes, const Size& slot) {
      return row_.keep(start + slot, ir::loop::elementwise(Op::Exp, {row_.kept(start + slot, lanes.count) - peak}));
    });
    known_[id] = [=, this](const Size& slot, int count) { return row_.kept(start + slot, count) * (b_.real(1) / sum); };
  }

  void hadamard(NodeId id) {
    const Size start = reserve();
    const Value scale = b_.real(1 / std::sqrt(static_cast<double>(row_.length().constant())));
    row_.visit([&](const Shape& at, const Lanes& lanes, const Size& slot) {
      row_.keep(start + slot, operandOf(id)(at, lanes, slot) * scale);
    });
    row_.transform(start);
    known_[id] = [=, this](const Size& slot, int count) { return row_.kept(start + slot, count); };
  }

  // Data far from zero must not cancel, and a constant row must give zeros even with a tiny epsilon. So all is relative
  // to the row's first element, and the variance is taken around the mean in a pass of its own.
  void normalize(NodeId id) {
    Builder& b = b_;
    const Size start = reserve();
    const Value length = cast(b.lower(row_.length()), b.working());
    const Value origin = row_.first(operandOf(id));
    const Value sum = row_.fold(Op::Add, b.working(), [&](const Shape& at, const Lanes& lanes, const Size& slot) {
      return row_.keep(start + slot, operandOf(id)(at, lanes, slot) - origin);
    });
    const auto centred = [=, this](const Size& slot, int count) {
      return row_.kept(start + slot, count) - sum / length;
    };
    const Value isFar = less(b.real(ir::kFarMean), compute(Op::Abs, {sum / length}));
    const Value shrink = select(isFar, b.real(ir::kScaleOfFarRows), b.real(1));
    const Value squares = row_.fold(Op::Add, b.working(), [&](const Shape&, const Lanes& lanes, const Size& slot) {
      const Value x = centred(slot, lanes.count) * shrink;
      return x * x;
    });
    const Value epsilon = elementOf(b, kernel_, kernel_[id].operands[1], {}, {});
    const Value scale = shrink / compute(Op::Sqrt, {squares / length + epsilon * shrink * shrink});
    known_[id] = [=](const Size& slot, int count) { return centred(slot, count) * scale; };
  }

  Builder& b_;
  const Kernel& kernel_;
  const Row& row_;
  std::map<NodeId, std::function<Value(const Size& slot, int count)>> known_;
  Size scratch_;
};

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
  Sweep along{shape, {}, reduced, lanes};
  Sweep across{shape, kept, {}, 1};
  double lowest = price({shape, kept, reduced, lanes});
  for (size_t outer = 1; outer < reduced.size(); ++outer) {
    const auto cut = reduced.begin() + static_cast<int64_t>(outer);
    Sweep trial{shape, kept, {cut, reduced.end()}, lanes};
    trial.outer.insert(trial.outer.end(), reduced.begin(), cut);
    if (const double cost = price(trial); cost < lowest) {
      lowest = cost;
      along = {shape, {reduced.begin(), cut}, trial.inner, lanes};
    }
  }
  // With lanes across its rows, a transform would need a register for each element.
  const bool transforms =
      std::ranges::any_of(ir::axesBetween(0, kernel.size()), [&](NodeId id) { return kernel[id].op == Op::Hadamard; });
  for (auto cut = kept.begin(); cut != kept.end(); ++cut) {
    Sweep trial{shape, reduced, {cut, kept.end()}, lanes};
    trial.outer.insert(trial.outer.end(), kept.begin(), cut);
    if (const double cost = price(trial); cost < lowest && !transforms) {
      lowest = cost;
      along = {shape, {}, reduced, 1};
      across = {shape, {kept.begin(), cut}, trial.inner, lanes};
    }
  }

  Shape oneForEachRow = shape;
  for (const int axis : reduced) oneForEachRow[axis] = 1;
  const std::vector<int> ofElements = ir::loop::outputsOf(kernel, shape);
  const std::vector<int> ofRows =
      oneForEachRow == shape ? std::vector<int>() : ir::loop::outputsOf(kernel, oneForEachRow);
  const Size weight = ceilDiv(product(pick(shape, reduced)), along.lanes) * (ofElements.empty() ? 4 : 16);
  Size scratch;
  const Size tasks = across.emit(b, site.machine, weight, [&](const Shape& coordinates, const Lanes& active) {
    const Row row(b, along, coordinates, active);
    const Reductions reductions(b, kernel, row);
    scratch = reductions.scratch();
    if (!ofElements.empty()) {
      row.visit([&](const Shape& at, const Lanes& own, const Size& slot) {
        writeOutputs(b, kernel, ofElements, at, own, reductions.given(at, slot, own.count));
      });
    }
    writeOutputs(b, kernel, ofRows, coordinates, active, reductions.given(coordinates, 0, active.count));
  });
  return {tasks, scratch};
}

}  // namespace

extern constexpr KernelKind kRows{[](const Site& site) { return site.node().family() == ir::Family::Reduction; },
                                  lowerRows};

}  // namespace sol::cpu
