// Scatters, without atomics, so that the schedule alone fixes the order of a sum. The first program copies the base.
#include <algorithm>

#include "plugins/devices/gpu/kernels/map.h"
#include "plugins/devices/gpu/kernels/sort.h"

namespace sol::gpu {
namespace {

// The axes of a scatter's updates, by whether an update stays in place along them.
struct Scatter {
  explicit Scatter(const Site& site)
      : kernel(site.kernel),
        node(site.node()),
        updates(kernel[node.operands[1]].type.shape),
        aimed(ir::axesBetween(0, node.type.rank())) {
    for (int own = 0; own < std::ssize(updates); ++own) {
      const auto found = std::ranges::find_if(aimed, [&](int axis) {
        return provablyNonNegative(node.type.shape[axis] - updates[own]) &&
               ir::loop::countsAlong(kernel, node.operands[axis + 2], own);
      });
      Axes& axes = found == aimed.end() ? serial : parallel;
      axes.push_back(own);
      if (found == aimed.end()) continue;
      kept.push_back(*found);
      aimed.erase(found);
    }
  }

  Size lines() const { return product(pick(updates, parallel)); }
  Size steps() const { return product(pick(updates, serial)); }

  // The coordinates of an update.
  Shape at(const Size& line, const Size& step) const {
    Shape coordinates(updates.size());
    for (const auto& [axes, flat] : {std::pair(&parallel, &line), std::pair(&serial, &step)}) {
      const Shape own = unflatten(*flat, pick(updates, *axes));
      for (size_t i = 0; i < own.size(); ++i) coordinates[(*axes)[i]] = own[i];
    }
    return coordinates;
  }

  // Whether it adds whole rows, as an embedding's gradient does: one index says where all the lines of a step go.
  bool addsRows() const {
    if (node.op != Op::ScatterSum || !isFloat(node.type.dtype) || aimed.size() != 1 || serial.empty()) return false;
    const Node& index = kernel[node.operands[aimed[0] + 2]];
    return lines() == 1 ||
           (index.op == Op::Broadcast && product(pick(kernel[index.operands[0]].type.shape, parallel)) == 1);
  }

  const Kernel& kernel;
  const Node& node;
  const Shape& updates;
  Axes parallel;
  Axes serial;
  Axes kept;   // The output's axis for each parallel one.
  Axes aimed;  // The output's other axes.
};

// Each element of the output belongs to one thread, so updates that collide apply in their order. Threads divide the
// lines, and then bands of another axis.
void applyInOrder(Lowering& out, const Scatter& scatter) {
  constexpr int64_t kEnoughThreads = 8192;
  constexpr int64_t kMostRounds = 32;
  const Shape& shape = scatter.node.type.shape;
  const Axes& aimed = scatter.aimed;
  const Size lines = scatter.lines();
  const Size steps = scatter.steps();
  const auto widest = std::ranges::max_element(aimed, {}, [&](int axis) { return typical(shape[axis]); });
  const Size extent = widest == aimed.end() ? 1 : shape[*widest];
  // On a CPU, a thread that skips an update is no quicker than one that applies it.
  const Size bands = out.limits.processor != 0 ? 1 : max(min(min(kEnoughThreads / max(lines, 1), steps), extent), 1);
  Shape rounds{1};
  const Size share = out.limits.processor != 0 ? max(ceilDiv(steps, kMostRounds), kMostTurns) : steps;
  while (std::ssize(rounds) < kMostRounds && !provablyNonNegative(share * std::ssize(rounds) - steps))
    rounds.push_back(min(max(steps - 1, 0) / (share * std::ssize(rounds)), 1));
  const auto apply = [&](Builder& b, const Size& item) {
    const Shape own = place(b, item, {b.name(bands), lines});
    const Size length = b.name(ceilDiv(extent, b.name(bands)));
    std::optional<ir::loop::Band> band;
    if (bands != 1 && widest != aimed.end()) band = {*widest, own[0] * length, own[0] * length + length};
    const Size first =
        rounds.size() == 1 ? 0 : b.name(b.pure({Code::Round, b.conventions().positions}), kMostRounds) * share;
    b.loop(first, rounds.size() == 1 ? steps : b.name(min(first + share, steps)), 1, [&](const Size& step) {
      applyUpdate(b, out.kernel, scatter.node, scatter.at(own[1], b.name(step, steps)), {}, band);
    });
  };
  out.addThreads(lines * bands * min(product(shape), 1), apply, rounds);
}

// Sorts the steps by their rows, so that those of one row are a run, and cuts that order into chunks. A thread sums the
// runs of one chunk, for a vector of lines. It adds those that start there to the output. The part of a run that has
// started in an earlier chunk goes to scratch memory, from where a last program adds it.
class RowSums {
 public:
  RowSums(Lowering& out, const Scatter& scatter) : out_(out), scatter_(scatter) {
    while (scatter.lines() % width_ != 0) width_ /= 2;
  }

  void lower() {
    order_ =
        addSort(out_, 1, scatter_.steps(), [&](Builder& b, const Size&, const Size& step) { return rowOf(b, step); });
    const Size skipped = ceilDiv(scatter_.steps() * 2, 8) * 8;
    partials_ = out_.scratch(dtype_, skipped + ceilDiv(chunks_ * scatter_.lines(), 8) * 8);
    firstPartial_ = skipped;
    out_.addThreads(chunks_ * (scatter_.lines() / width_), [&](Builder& b, const Size& item) { sumChunk(b, item); });
    const Teams teams{8, 16, false};
    const Size tiles = ceilDiv(scatter_.lines() / width_, teams.count);
    out_.add(teams.threads(), chunks_ * tiles, [&](Workgroup& group) { addContinued(group, teams, tiles); });
  }

 private:
  static constexpr int64_t kChunk = 16;

  Value rowOf(Builder& b, const Size& step) const {
    const int axis = scatter_.aimed[0];
    const Value index = elementOf(b, out_.kernel, scatter_.node.operands[axis + 2], scatter_.at(0, step), {});
    const Value last = cast(b.lower(scatter_.node.type.shape[axis] - 1), DType::I64);
    return cast(compute(Op::Max, {compute(Op::Min, {index, last}), number(index, 0)}), DType::I32);
  }

  // The step at a place in the sorted order, which is clamped into range.
  Size stepAt(Builder& b, const Size& place) const {
    return b.name(load(b, order_, b.name(max(min(place, scatter_.steps() - 1), 0)), {}), scatter_.steps());
  }

  // Where the second half of the sort's array says which row's run a chunk continues, or -1.
  Size continuedSlot(const Size& chunk) const { return scatter_.steps() + chunk; }
  Size partialSlot(const Size& chunk, const Size& line) const {
    return firstPartial_ + chunk * scatter_.lines() + line;
  }

  void addToRow(Builder& b, Value row, const Shape& lines, const Values& sums) const {
    const Size target = b.name(row, scatter_.node.type.shape[scatter_.aimed[0]]);
    std::vector<Cell> cells;
    for (const Size& line : lines) {
      Shape at(scatter_.node.type.rank());
      const Shape own = pick(scatter_.at(line, 0), scatter_.parallel);
      for (size_t i = 0; i < own.size(); ++i) at[scatter_.kept[i]] = own[i];
      at[scatter_.aimed[0]] = target;
      const auto [array, offset] = ir::loop::outputAddress(out_.kernel, at);
      cells.push_back({at, load(b, array, offset, {}) + sums[cells.size()]});
    }
    storeCells(b, cells, [&](const Cell& cell) {
      return Stores{{ir::loop::outputAddress(out_.kernel, cell.at), cell.anchor.value_or(row)}};
    });
  }

  void sumChunk(Builder& b, const Size& item) const {
    const Shape own = place(b, item, {chunks_, scatter_.lines() / width_});
    const Shape lines = runOf(b, own[1], width_, scatter_.lines()).positions;
    const Size first = own[0] * kChunk;
    const Size end = b.name(min(first + kChunk, scatter_.steps()));
    const Value opening = rowOf(b, stepAt(b, first));
    const Value continues = b.less(0, first) & equal(opening, rowOf(b, stepAt(b, first - 1)));
    const Value continued = select(continues, opening, number(opening, -1));
    when(b, below(b, own[1], 1), [&] { store(b, order_, continuedSlot(own[0]), {}, continued); });
    const Values sums = ir::mapped(lines, [&](const Size&) { return b.variable(b.real(0)); });
    b.loop(first, end, 1, [&](const Size& position) {
      const Size step = stepAt(b, position);
      const Value row = rowOf(b, step);
      const Value goesOn = b.less(position + 1, end) & equal(row, rowOf(b, stepAt(b, position + 1)));
      Values totals;
      for (size_t i = 0; i < lines.size(); ++i) {
        totals.push_back(b.read(sums[i]) +
                         elementOf(b, out_.kernel, scatter_.node.operands[1], scatter_.at(lines[i], step), {}));
        b.assign(sums[i], select(goesOn, totals[i], b.real(0)));
      }
      const auto putAside = [&] {
        for (size_t i = 0; i < lines.size(); ++i) store(b, partials_, partialSlot(own[0], lines[i]), {}, totals[i]);
      };
      b.branch(goesOn, {},
               [&] { b.branch(equal(row, continued), putAside, [&] { addToRow(b, row, lines, totals); }); });
    });
  }

  // The workgroups of the first chunk that continues a run add up all its parts.
  void addContinued(Workgroup& group, const Teams& teams, const Size& tiles) const {
    constexpr int kChunkBits = 27;
    Builder& b = group.b;
    const Shape own = place(b, group.number, {chunks_, tiles});
    const Run lines =
        runOf(b, own[1] * teams.count + b.name(group.thread % teams.count, teams.count), width_, scatter_.lines());
    const auto continuedAt = [&](const Size& chunk) { return load(b, order_, continuedSlot(chunk), {}); };
    const Value row = continuedAt(own[0]);
    const Value isRepeat = equal(row, continuedAt(b.name(max(own[0] - 1, 0)))) | less(row, number(row, 0));
    b.branch(isRepeat, {}, [&] {
      const Value last = b.variable(b.lower(own[0]));
      b.loop(kChunkBits, [&](const Size& done) {
        const Value trial = b.read(last) + compute(Op::ShiftLeft, {b.lower(1), b.lower(kChunkBits - 1 - done)});
        b.branch(less(trial, b.lower(chunks_)),
                 [&] { b.assign(last, select(equal(row, continuedAt(b.name(trial, chunks_))), trial, b.read(last))); });
      });
      Values sums = ir::mapped(lines.positions, [&](const Size&) { return b.variable(b.real(0)); });
      teams.visit(group, own[0], b.name(b.read(last), chunks_) + 1, [&](const Size& chunk) {
        for (size_t i = 0; i < sums.size(); ++i)
          b.assign(sums[i], b.read(sums[i]) + load(b, partials_, partialSlot(chunk, lines.positions[i]), {}));
      });
      sums = teams.combine(group, Op::Add, ir::mapped(sums, [&](Value sum) { return b.read(sum); }));
      when(b, both(lines.inside[0], below(b, teams.member(group), 1)),
           [&] { addToRow(b, row, lines.positions, sums); });
    });
  }

  Lowering& out_;
  const Scatter& scatter_;
  const DType dtype_ = scatter_.node.type.dtype;
  const Size chunks_ = ceilDiv(scatter_.steps(), kChunk);
  int width_ = std::min(vectorWidth(out_.kernel, out_.machine), 4);
  Array order_{};
  Array partials_{};
  Size firstPartial_;
};

void lowerScatter(Lowering& out) {
  // With fewer steps, a thread is done with them all before a sort would be.
  constexpr int64_t kFewestSorted = 64;
  const Scatter scatter(out);
  if (!ir::loop::scattersInPlace(out.kernel, out.node()))
    lowerMap(out,
             [&](Builder& b, const Shape& at) { return elementOf(b, out.kernel, out.node().operands[0], at, {}); });
  const auto inOrder = [&] { applyInOrder(out, scatter); };
  if (out.limits.processor != 0 || !scatter.addsRows()) return inOrder();
  const Size steps = scatter.steps() * min(product(out.node().type.shape), 1);
  out.either(steps, kFewestSorted, inOrder, [&] { RowSums(out, scatter).lower(); });
}

}  // namespace

extern constexpr KernelKind kScatter{[](const Site& site) { return site.node().family() == ir::Family::Scatter; },
                                     lowerScatter};

}  // namespace sol::gpu
