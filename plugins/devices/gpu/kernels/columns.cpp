// Reductions across the innermost axis, such as a bias's gradient and batch norm's statistics, in one pass over memory.
//
//   a workgroup takes `across` vectors of neighbouring columns, and one split of their length
//     each of the `team` threads of a vector walks down its share, with all the reductions in registers
//     on the way it stores the outputs that there are for each element
//     then one thread for each column combines, through shared memory, what the team has found
//   a second program combines the splits, and computes the outputs for each column
//
// Sums of squares are merged from their parts' counts, means and squares, as in Chan, Golub and LeVeque, "Updating
// formulae and a pairwise algorithm for computing sample variances", 1979.
#include <algorithm>

#include "plugins/devices/gpu/kernels/rows.h"

namespace sol::gpu {
namespace {

constexpr int64_t kEnoughGroups = 512;
// A thread's steps. The upper limit keeps the rounding error small.
constexpr int64_t kLeastSteps = 4;
constexpr int64_t kMostSteps = 1024;
// The loads that a thread should have under way at once, to cover the latency of memory.
constexpr int kLoadsAtOnce = 4;
// The columns in a workgroup of the second program.
constexpr int kMergedColumns = 4;

// One reduction over a part of some columns. `means` are only for Op::ReduceSquares, and are relative to the first
// element of each column.
struct Partial {
  Values totals;
  Values means;
};

Value atLeastOne(Value count) { return compute(Op::Max, {count, number(count, 1)}); }

class Columns {
 public:
  Columns(Lowering& out, const RowLayout& layout) : out_(out), kernel_(out.kernel), layout_(layout) {
    for (NodeId id = 0; id < kernel_.size(); ++id) {
      if (isAnchor(kernel_[id])) reductions_.push_back(id);
    }
    const Size wanted = min(layout.length() / (kLeastSteps * teams_.size), ceilDiv(kEnoughGroups, max(tiles_, 1)));
    splits_ = max(max(wanted, ceilDiv(layout.length(), kMostSteps * teams_.size)), 1);
    slots_ = ceilDiv(layout.count() * splits_, 8) * 8;
  }

  void lower() {
    out_.add(teams_.threads(), tiles_ * splits_, [&](Workgroup& group) { reduceSplit(group); });
    if (splits_ == 1) return;
    out_.scratch(DType::F64, slots_ * (2 * std::ssize(reductions_)));
    const Teams teams{powerOfTwoFor(typical(splits_) / 2, std::min(out_.limits.threads, 512) / kMergedColumns),
                      kMergedColumns, false};
    out_.add(teams.threads(), ceilDiv(layout_.count(), teams.count), [&](Workgroup& group) { merge(group, teams); });
  }

 private:
  bool isSquares(size_t i) const { return kernel_[reductions_[i]].op == Op::ReduceSquares; }
  DType dtypeOf(size_t i) const { return kernel_[reductions_[i]].type.dtype; }
  Op combinerAt(size_t i) const { return combinerOf(kernel_[reductions_[i]].op); }
  Value neutral(Builder& b, size_t i) const { return b.constant(dtypeOf(i), identityOf(combinerAt(i), dtypeOf(i))); }

  // Each reduction has two arrays in scratch memory, with eight bytes for each column of each split.
  ir::loop::Address slotOf(size_t i, bool ofMean, const Size& split, const Size& column) const {
    const Size each = slots_ * (8 / bytesOf(dtypeOf(i)));
    const Array array{ir::loop::kScratch, dtypeOf(i), each * (2 * std::ssize(reductions_))};
    return {array, each * (2 * static_cast<int64_t>(i) + (ofMean ? 1 : 0)) + split * layout_.count() + column};
  }

  // Where a split begins, and where it ends.
  std::pair<Size, Size> boundsOf(Builder& b, const Size& split) const {
    const Size each = b.name(ceilDiv(layout_.length(), b.name(splits_)));
    return {b.name(min(split * each, layout_.length())), b.name(min(split * each + each, layout_.length()))};
  }

  Values elementsOf(Builder& b, size_t i, const Run& columns, const Size& position, const Lanes& lanes = {}) const {
    return ir::mapped(columns.positions, [&](const Size& column) {
      return elementOf(b, kernel_, kernel_[reductions_[i]].operands[0], layout_.at(column, position), lanes);
    });
  }

  int stepsAtOnce() const {
    const auto isLarge = [&](const ir::Port& port) {
      return 8 * typical(product(kernel_[port.node].type.shape)) >= typical(product(layout_.shape));
    };
    const auto loads = static_cast<int>(std::ranges::count_if(kernel_.inputs(), isLarge));
    return out_.limits.processor != 0 || loads == 0 ? 1 : std::max(kLoadsAtOnce / loads, 1);
  }

  // One thread's share of a split. Its squares are taken around its own first element, so they hardly cancel.
  std::vector<Partial> walk(Workgroup& group, const Run& columns, const Size& begin, const Size& end) const {
    Builder& b = group.b;
    const Size first = b.name(min(begin + teams_.member(group), max(layout_.length() - 1, 0)), layout_.length());
    const Lanes guarded{.mayStray = !provablyLess(0, layout_.length())};
    std::vector<Partial> sums(reductions_.size());
    std::vector<Values> origins(sums.size());
    for (size_t i = 0; i < sums.size(); ++i) {
      if (isSquares(i)) origins[i] = elementsOf(b, i, columns, first, guarded);
      sums[i].totals = ir::mapped(columns.positions, [&](const Size&) { return b.variable(neutral(b, i)); });
      sums[i].means = ir::mapped(origins[i], [&](Value) { return b.variable(neutral(b, i)); });
    }
    const auto step = [&](const Size& counter) {
      const Size position = b.name(counter, layout_.length());
      for (size_t i = 0; i < sums.size(); ++i) {
        for (size_t lane = 0; Value x : elementsOf(b, i, columns, position)) {
          const Value total = b.read(sums[i].totals[lane]);
          if (isSquares(i)) {
            x = x - origins[i][lane];
            b.assign(sums[i].means[lane], b.read(sums[i].means[lane]) + x);
          }
          b.assign(sums[i].totals[lane++], isSquares(i) ? fma(x, x, total) : compute(combinerAt(i), {total, x}));
        }
      }
      const auto cellOf = [&](const Size& column) { return Cell{layout_.at(column, position)}; };
      writeCells(b, kernel_, ir::loop::outputsOf(kernel_, layout_.shape), ir::mapped(columns.positions, cellOf), {});
    };
    when(b, columns.inside[0], [&] {
      const int unrolled = stepsAtOnce();
      const Size own = b.name(begin + teams_.member(group));
      const Size rest =
          unrolled == 1 ? own : b.name(own + (end - begin) / (unrolled * teams_.size) * (unrolled * teams_.size));
      if (unrolled > 1) {
        b.loop(own, rest, unrolled * teams_.size, [&](const Size& counter) {
          for (int i = 0; i < unrolled; ++i) step(counter + i * teams_.size);
        });
      }
      b.loop(rest, end, teams_.size, step);
    });

    for (size_t i = 0; i < sums.size(); ++i) {
      for (Value& total : sums[i].totals) total = b.read(total);
      if (!isSquares(i)) continue;
      const Value count = atLeastOne(countOf(b, teams_.member(group), end - begin, dtypeOf(i)));
      for (size_t lane = 0; const Value reference : elementsOf(b, i, columns, 0, guarded)) {
        const Value sum = b.read(sums[i].means[lane]);
        const Value rest = sums[i].totals[lane] - sum * (sum / count);
        sums[i].totals[lane] = compute(Op::Max, {rest, number(rest, 0)});
        sums[i].means[lane] = origins[i][lane] - reference + sum / count;
        ++lane;
      }
    }
    return sums;
  }

  // How many elements of each column a member of a team takes.
  Value countOf(Builder& b, const Size& member, const Size& length, DType dtype) const {
    return cast(b.lower(ceilDiv(max(length - member, 0), teams_.size)), dtype);
  }

  // What a team has found for one reduction of one column. `parts` has its totals, and then its means.
  Partial combine(Builder& b, size_t i, const Array& parts, const Size& column, const Size& length) const {
    const auto fold = [&](const std::function<Value(const Size& member)>& term) {
      const Value total = b.variable(neutral(b, i));
      b.loop(teams_.size,
             [&](const Size& member) { b.assign(total, compute(combinerAt(i), {b.read(total), term(member)})); });
      return b.read(total);
    };
    const auto read = [&](const Size& row) { return load(b, parts, row * held_ + column, {}); };
    if (!isSquares(i)) return {{fold(read)}};
    const auto countIn = [&](const Size& member) { return countOf(b, member, length, dtypeOf(i)); };
    const Value mean = fold([&](const Size& member) { return read(member + teams_.size) * countIn(member); }) /
                       atLeastOne(cast(b.lower(length), dtypeOf(i)));
    const Value squares = fold([&](const Size& member) {
      const Value gap = read(member + teams_.size) - mean;
      return fma(gap * countIn(member), gap, read(member));
    });
    return {{squares}, {mean}};
  }

  void reduceSplit(Workgroup& group) const {
    Builder& b = group.b;
    const Shape own = place(b, group.number, {b.name(splits_), tiles_});
    const Size vector = b.name(group.thread % teams_.count, teams_.count);
    const auto [begin, end] = boundsOf(b, own[0]);
    const std::vector<Partial> sums =
        walk(group, runOf(b, own[1] * teams_.count + vector, layout_.width, layout_.count()), begin, end);

    // A thread takes several columns in turn if there are more of them than threads.
    std::vector<std::vector<Partial>> found((held_ + group.threads - 1) / group.threads);
    const auto columnIn = [&](size_t turn) { return group.thread + static_cast<int64_t>(turn) * group.threads; };
    std::map<DType, Array> exchanges;
    for (size_t i = 0; i < sums.size(); ++i) {
      if (!exchanges.contains(dtypeOf(i)))
        exchanges.emplace(dtypeOf(i), group.shared(dtypeOf(i), int64_t{2} * teams_.size * held_));
      const Array& parts = exchanges.at(dtypeOf(i));
      if (i > 0) group.barrier();
      Size start = teams_.member(group) * held_ + vector * layout_.width;
      for (const Values& values : {sums[i].totals, sums[i].means}) {
        for (int lane = 0; lane < std::ssize(values); ++lane) store(b, parts, start + lane, {}, values[lane]);
        start = start + teams_.size * held_;
      }
      group.barrier();
      for (size_t turn = 0; turn < found.size(); ++turn) {
        const Value total = b.variable(neutral(b, i));
        const Value mean = b.variable(neutral(b, i));
        when(b, below(b, columnIn(turn), held_), [&, length = end - begin] {
          const Partial whole = combine(b, i, parts, b.name(columnIn(turn), held_), length);
          b.assign(total, whole.totals.front());
          if (isSquares(i)) b.assign(mean, whole.means.front());
        });
        found[turn].push_back({{b.read(total)}, {b.read(mean)}});
      }
    }
    for (size_t turn = 0; turn < found.size(); ++turn) {
      const Run column = runOf(b, own[1] * held_ + columnIn(turn), 1, layout_.count());
      when(b, both(below(b, columnIn(turn), held_), column.inside[0]), [&] {
        if (splits_ == 1) return finish(b, column, found[turn]);
        storePartials(b, column.positions[0], own[0], found[turn]);
      });
    }
  }

  void storePartials(Builder& b, const Size& column, const Size& split, const std::vector<Partial>& sums) const {
    for (size_t i = 0; i < sums.size(); ++i) {
      const auto put = [&](bool ofMean, Value value) {
        const auto [array, offset] = slotOf(i, ofMean, split, column);
        store(b, array, offset, {}, value);
      };
      put(false, sums[i].totals.front());
      if (isSquares(i)) put(true, sums[i].means.front());
    }
  }

  void merge(Workgroup& group, const Teams& teams) const {
    Builder& b = group.b;
    const Run column = runOf(b, teams.item(group), 1, layout_.count());
    const auto read = [&](size_t i, bool ofMean, const Size& split) {
      const auto [array, offset] = slotOf(i, ofMean, split, column.positions[0]);
      return load(b, array, offset, {});
    };
    const auto countIn = [&](size_t i, const Size& split) {
      const auto [begin, end] = boundsOf(b, split);
      return cast(b.lower(end - begin), dtypeOf(i));
    };
    // In one loop, so that the loads of all the reductions are under way together.
    const auto fold = [&](const Axes& some, const std::function<Value(size_t, const Size&)>& term) {
      const Values totals = ir::mapped(some, [&](size_t i) { return b.variable(neutral(b, i)); });
      teams.visit(group, 0, b.name(splits_), [&](const Size& split) {
        for (size_t k = 0; k < some.size(); ++k)
          b.assign(totals[k], compute(combinerAt(some[k]), {b.read(totals[k]), term(some[k], split)}));
      });
      std::map<size_t, Value> combined;
      for (size_t k = 0; k < some.size(); ++k)
        combined.emplace(some[k], teams.combine(group, combinerAt(some[k]), {b.read(totals[k])}).front());
      return combined;
    };
    Axes some = ir::axesBetween(0, static_cast<int>(reductions_.size()));
    const auto sums = fold(some, [&](size_t i, const Size& split) {
      return isSquares(i) ? read(i, true, split) * countIn(i, split) : read(i, false, split);
    });
    std::erase_if(some, [&](size_t i) { return !isSquares(i); });
    const auto squares = fold(some, [&](size_t i, const Size& split) {
      const Value gap = read(i, true, split) - sums.at(i) / atLeastOne(cast(b.lower(layout_.length()), dtypeOf(i)));
      return fma(gap * countIn(i, split), gap, read(i, false, split));
    });
    std::vector<Partial> results;
    results.reserve(sums.size());
    for (const auto& [i, sum] : sums) results.push_back({{isSquares(i) ? squares.at(i) : sum}});
    when(b, both(column.inside[0], below(b, teams.member(group), 1)), [&] { finish(b, column, results); });
  }

  // Writes the outputs that there are for each column.
  void finish(Builder& b, const Run& columns, const std::vector<Partial>& sums) const {
    std::vector<int> outputs = ir::loop::outputsOf(kernel_);
    std::erase_if(outputs, [&](int i) { return kernel_[kernel_.outputs()[i].node].type.shape == layout_.shape; });
    for (size_t lane = 0; lane < columns.positions.size(); ++lane) {
      const auto given = [&](NodeId id, const Shape&) {
        const auto found = std::ranges::find(reductions_, id);
        return found == reductions_.end() ? std::nullopt
                                          : std::optional(sums[found - reductions_.begin()].totals[lane]);
      };
      writeCells(b, kernel_, outputs, {{layout_.at(columns.positions[lane], 0)}}, given);
    }
  }

  Lowering& out_;
  const Kernel& kernel_;
  const RowLayout& layout_;
  const Teams teams_{out_.schedule.team, out_.schedule.across, false};
  const int held_ = teams_.count * layout_.width;  // The columns of a workgroup.
  const Size tiles_ = ceilDiv(layout_.count() / layout_.width, teams_.count);
  std::vector<NodeId> reductions_;
  Size splits_;
  Size slots_;
};

}  // namespace

bool reducesColumns(const Site& site, const RowLayout& layout) {
  const Kernel& kernel = site.kernel;
  std::vector<bool> isReduced(kernel.size());  // Whether the node is a reduction, or reads one.
  for (NodeId id = 0; id < kernel.size(); ++id) {
    const Node& node = kernel[id];
    const bool reads = std::ranges::any_of(node.operands, [&](NodeId operand) { return isReduced[operand]; });
    isReduced[id] = reads || isAnchor(node);
    if (isReduced[id] && (node.type.shape == layout.shape || (reads && isAnchor(node)))) return false;
  }
  return !layout.liesAlong;
}

void lowerColumns(Lowering& out, const RowLayout& layout) { Columns(out, layout).lower(); }

}  // namespace sol::gpu
