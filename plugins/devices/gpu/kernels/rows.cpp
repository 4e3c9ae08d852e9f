// Reductions, softmax and normalization. A workgroup has `across` teams of `team` threads, and a team works on one row:
// each member combines some of its elements in registers, and the team then combines those results.
//
// A kernel may have several reductions of the same rows, which its team does one after another. A short row is read
// once, and stays in registers. Of a long one, the maximum and the sum of exponentials take one pass together (Milakov
// and Gimelshein, "Online normalizer calculation for softmax", 2018).
//
// A reduction with only a few long rows splits them among workgroups, and a second program combines the parts. Rows
// that are columns in memory go to columns.cpp.
#include "plugins/devices/gpu/kernels/rows.h"

#include <algorithm>

#include "ir/library/layers.h"
#include "ir/loop/math.h"

namespace sol::gpu {
namespace {

// The most elements of a row that one thread keeps in registers.
constexpr int64_t kMostHeld = 32;

// Whether the rows start at whole vectors although their length is odd, as in a slice of a padded matrix.
bool hasAlignedRows(const Site& site, const RowLayout& layout, int width) {
  const NodeId operand = site.node().operands[0];
  const Size row = Size::index(0, layout.count());
  const Size first = Size::index(1, layout.length() / width) * width;
  const auto start = ir::loop::addressOf(site.kernel, operand, layout.at(row, first), true);
  return layout.reduced.size() == 1 && start && isAligned(start->array, start->offset, width);
}

// A few long rows are cut into splits, until there are this many workgroups or a thread has this few steps.
constexpr int64_t kEnoughGroups = 512;
constexpr int64_t kLeastSteps = 64;

// One team's row.
class Row {
 public:
  Row(Workgroup& group, const Lowering& out, const RowLayout& layout, const Teams& teams, const Size& item)
      : group_(group),
        b_(group.b),
        kernel_(out.kernel),
        layout_(layout),
        teams_(teams),
        own_(runOf(b_, item, 1, layout.count())),
        start_(layout.at(own_.positions[0], 0)) {}

  using Term = std::function<Value(Value)>;

  // Combines a function of the elements of a reduction's operand, in some of the row's whole runs.
  Value foldRuns(const Node& node, Op op, const Size& begin, const Size& end) const {
    const auto add = [&](const Size& run, Value total) {
      return compute(op, {total, combined(node, op, elementsOf(run), std::identity())});
    };
    return teams_.fold(group_, op, node.type.dtype, begin, end, add);
  }

  // Holds for the one thread that writes the row's result.
  Condition leads() const { return both(own_.inside[0], below(b_, teams_.member(group_), 1)); }
  void writeOne(Value result) const { writeCells(b_, kernel_, {{start_, result, leads()}}); }

  void reduceAndWrite() {
    for (NodeId id = 0; id < kernel_.size(); ++id) {
      const Node& node = kernel_[id];
      if (node.op == Op::Softmax) {
        softmax(id);
      } else if (node.op == Op::Normalize) {
        normalize(id);
      } else if (node.op == Op::ReduceSquares) {
        const auto centred = centring(node).first;
        know(id, fold(node, Op::Add, [&](Value x) { return centred(x) * centred(x); }));
      } else if (const std::optional<NodeId> sum = sumOfExponentials(id)) {
        const auto [peak, total] = peakAndSum(node);
        know(id, peak);
        know(*sum, total);
      } else if (node.family() == ir::Family::Reduction && !known_.contains(id)) {
        know(id, fold(node, combinerOf(node.op)));
      }
    }
    const std::vector<int> ofElements = ir::loop::outputsOf(kernel_, layout_.shape);
    const auto write = [&](const std::vector<Shape>& elements, const Condition& inside) {
      writeCells(b_, kernel_, ofElements, mapped(elements, [&](const Shape& at) { return Cell{at, {}, inside}; }),
                 given());
    };
    const auto writeAll = [&] {
      for (const Piece& piece : unrolledPieces()) write(piece.elements, piece.inside);
      if (!isHeld()) teams_.visit(group_, 0, runs(), [&](const Size& run) { write(elementsOf(run), {}); });
    };
    if (!ofElements.empty()) when(b_, own_.inside[0], writeAll);
    std::vector<int> ofRows = ir::loop::outputsOf(kernel_);
    std::erase_if(ofRows, [&](int output) { return std::ranges::count(ofElements, output) > 0; });
    writeCells(b_, kernel_, ofRows, {{.at = start_, .inside = leads()}}, given());
  }

 private:
  ir::loop::Given given() const {
    return [this](NodeId id, const Shape& at) {
      const auto found = known_.find(id);
      return found == known_.end() ? std::nullopt : std::optional(found->second(at));
    };
  }

  Value element(const Node& node, const Shape& at, const Lanes& lanes = {}) const {
    return elementOf(b_, kernel_, node.operands[0], at, lanes, given());
  }

  void know(NodeId id, Value value) {
    known_[id] = [value](const Shape&) { return value; };
  }

  Size runs() const { return layout_.length() / layout_.width; }

  bool isHeld() const {
    const bool fits = runs().isConstant() && ceilDiv(runs(), teams_.size).constant() * layout_.width <= kMostHeld;
    return fits && layout_.width > 1 && group_.limits.processor == 0;
  }

  // Elements that a thread takes outside any loop. They can be read even if they are not `inside`.
  struct Piece {
    std::vector<Shape> elements;
    Condition inside;
  };

  // Those of a row that stays in registers, and those after its last whole run. The builder merges equal loads and
  // equal arithmetic, so later passes over them read and compute nothing again.
  std::vector<Piece> unrolledPieces() const {
    std::vector<Piece> pieces;
    const Size member = teams_.member(group_);
    for (int64_t first = 0; isHeld() && first < runs().constant(); first += teams_.size)
      pieces.push_back({elementsOf(min(member + first, runs() - 1)), below(b_, member + first, runs())});
    const int64_t rest = (layout_.length() % layout_.width).constant();
    for (int64_t first = 0; first < rest; first += teams_.size) {
      const Size position = b_.name(runs() * layout_.width + min(member + first, rest - 1), layout_.length());
      pieces.push_back({{layout_.at(own_.positions[0], position)}, below(b_, member + first, rest)});
    }
    return pieces;
  }

  Value combined(const Node& node, Op op, const std::vector<Shape>& elements, const Term& term) const {
    Value total = term(element(node, elements.front()));
    for (const Shape& at : std::span(elements).subspan(1)) total = compute(op, {total, term(element(node, at))});
    return total;
  }

  Value fold(const Node& node, Op op, const Term& term = std::identity()) const {
    const Value neutral = b_.constant(node.type.dtype, identityOf(op, node.type.dtype));
    const auto add = [&](const Size& run, Value total) {
      return compute(op, {total, combined(node, op, elementsOf(run), term)});
    };
    Value total = isHeld() ? neutral : teams_.accumulate(group_, op, node.type.dtype, 1, 0, runs(), add);
    for (const auto& [elements, inside] : unrolledPieces()) {
      const Value more = compute(op, {total, combined(node, op, elements, term)});
      total = inside ? select(*inside, more, total) : more;
    }
    return teams_.combine(group_, op, {total}).front();
  }

  // For a maximum, the sum of exp(x - maximum), if the kernel has that and should take both in one pass.
  std::optional<NodeId> sumOfExponentials(NodeId peak) const {
    if (kernel_[peak].op != Op::ReduceMax || isHeld()) return std::nullopt;
    const auto operandOf = [&](NodeId id, Op op, size_t i) {
      return id >= 0 && kernel_[id].op == op ? kernel_[id].operands[i] : -1;
    };
    for (NodeId id = peak; id < kernel_.size(); ++id) {
      const NodeId shifted = operandOf(operandOf(id, Op::ReduceSum, 0), Op::Exp, 0);
      const bool isOfPeak = operandOf(operandOf(shifted, Op::Sub, 1), Op::Broadcast, 0) == peak;
      if (isOfPeak && kernel_[shifted].operands[0] == kernel_[peak].operands[0]) return id;
    }
    return std::nullopt;
  }

  std::pair<Value, Value> peakAndSum(const Node& node) const {
    const auto weight = [](Value x, Value peak) { return ir::loop::elementwise(Op::Exp, {x - peak}); };
    if (isHeld() || !provablyLess(0, layout_.length()) || group_.limits.processor != 0) {
      const Value peak = fold(node, Op::Max);
      return {peak, fold(node, Op::Add, [&](Value x) { return weight(x, peak); })};
    }
    const Value lowest = b_.constant(node.type.dtype, identityOf(Op::Max, node.type.dtype));
    const Value peak = b_.variable(lowest);
    const Value sum = b_.variable(number(lowest, 0));
    const auto add = [&](const std::vector<Shape>& elements) {
      const Value higher = compute(Op::Max, {b_.read(peak), combined(node, Op::Max, elements, std::identity())});
      const Value shift = select(equal(higher, lowest), number(lowest, 0), higher);
      const Value own = combined(node, Op::Add, elements, [&](Value x) { return weight(x, shift); });
      b_.assign(sum, fma(b_.read(sum), weight(b_.read(peak), shift), own));
      b_.assign(peak, higher);
    };
    teams_.visit(group_, 0, runs(), [&](const Size& run) { add(elementsOf(run)); });
    for (const Piece& piece : unrolledPieces()) when(b_, piece.inside, [&] { add(piece.elements); });
    const Value highest = teams_.combine(group_, Op::Max, {b_.read(peak)}).front();
    return {highest, teams_.combine(group_, Op::Add, {b_.read(sum) * weight(b_.read(peak), highest)}).front()};
  }

  void softmax(NodeId id) {
    const Node& node = kernel_[id];
    const auto [peak, sum] = peakAndSum(node);
    const Value scale = number(sum, 1) / sum;
    known_[id] = [=, this, &node, peak = peak](const Shape& at) {
      return ir::loop::elementwise(Op::Exp, {element(node, at) - peak}) * scale;
    };
  }

  // What subtracts the row's mean from an element, and how far that mean is from the first element. Data far from zero
  // must not cancel, and a constant row must give zeros. So all is relative to that first element.
  std::pair<Term, Value> centring(const Node& node) const {
    const Value origin = element(node, start_, {.mayStray = !provablyLess(0, layout_.length())});
    const Value count = cast(b_.lower(layout_.length()), origin.dtype());
    const Value mean = fold(node, Op::Add, [&](Value x) { return x - origin; }) / count;
    return {[=](Value x) { return x - origin - mean; }, mean};
  }

  // The variance is taken around the mean, in a pass of its own.
  void normalize(NodeId id) {
    const Node& node = kernel_[id];
    const Value count = cast(b_.lower(layout_.length()), b_.working());
    const Value epsilon = elementOf(b_, kernel_, node.operands[1], {}, {});
    const auto [centred, mean] = centring(node);
    const Value shrink =
        select(less(b_.real(ir::kFarMean), compute(Op::Abs, {mean})), b_.real(ir::kScaleOfFarRows), b_.real(1));
    const Value squares = fold(node, Op::Add, [&](Value x) { return centred(x) * shrink * (centred(x) * shrink); });
    const Value scale = shrink / compute(Op::Sqrt, {squares / count + epsilon * shrink * shrink});
    known_[id] = [=, this, &node](const Shape& at) { return centred(element(node, at)) * scale; };
  }

  std::vector<Shape> elementsOf(const Size& run) const {
    const Size first = b_.name(run, runs()) * layout_.width;
    return mapped(ir::axesBetween(0, layout_.width), [&](int i) { return layout_.at(own_.positions[0], first + i); });
  }

  Workgroup& group_;
  Builder& b_;
  const Kernel& kernel_;
  const RowLayout& layout_;
  Teams teams_;
  Run own_;
  Shape start_;
  std::map<NodeId, std::function<Value(const Shape&)>> known_;  // The elements of the reductions that are done.
};

void reduceSplit(Lowering& out, const RowLayout& layout, const Teams& teams, const Size& splits) {
  const Node& node = out.node();
  const Op op = combinerOf(node.op);
  const Size groups = ceilDiv(layout.count(), teams.count);
  const Array partials = out.scratch(node.type.dtype, layout.count() * splits);
  out.add(teams.threads(), groups * splits, [&](Workgroup& group) {
    Builder& b = group.b;
    const Size count = b.name(splits);
    const Size split = b.name(group.number / b.name(groups));
    const Size item = b.name(teams.item(group) - split * groups * teams.count);
    const Size all = layout.length() / layout.width;
    const Size runs = b.name(ceilDiv(all, count));
    const Row row(group, out, layout, teams, item);
    const Value partial = row.foldRuns(node, op, split * runs, b.name(min(split * runs + runs, all)));
    when(b, row.leads(), [&] { store(b, partials, item * count + split, {}, partial); });
  });
  out.add(teams.threads(), groups, [&](Workgroup& group) {
    Builder& b = group.b;
    const Size count = b.name(splits);
    const Size item = b.name(min(teams.item(group), layout.count() - 1));
    const auto add = [&](const Size& split, Value total) {
      return compute(op, {total, load(b, partials, item * count + split, {})});
    };
    const Value total = teams.fold(group, op, node.type.dtype, 0, count, add);
    Row(group, out, layout, teams, teams.item(group)).writeOne(total);
  });
}

void lowerRows(Lowering& out) {
  RowLayout layout(out);
  if (reducesColumns(out, layout)) return lowerColumns(out, layout);
  if (!layout.liesAlong) layout.width = 1;
  const Teams teams{out.schedule.team, out.schedule.across, layout.liesAlong};
  const Size groups = ceilDiv(layout.count(), teams.count);
  const auto whole = [&] {
    out.add(teams.threads(), groups,
            [&](Workgroup& group) { Row(group, out, layout, teams, teams.item(group)).reduceAndWrite(); });
  };
  const Kernel& kernel = out.kernel;
  const auto anchors =
      std::ranges::count_if(ir::axesBetween(0, kernel.size()), [&](NodeId id) { return isAnchor(kernel[id]); });
  const bool givesOneForEachRow = ir::loop::outputsOf(kernel, layout.shape).empty();
  const bool isPlain = anchors == 1 && out.node().op != Op::ReduceSquares && layout.length() % layout.width == 0;
  if (!isPlain || !givesOneForEachRow) return whole();
  const Size splits = min(layout.length() / layout.width / (kLeastSteps * teams.size), kEnoughGroups / max(groups, 1));
  out.either(splits, 2, whole, [&] { reduceSplit(out, layout, teams, splits); });
}

bool matches(const Site& site) { return site.node().family() == ir::Family::Reduction; }

constexpr std::array kRequired{&Schedule::across, &Schedule::team};

Schedule heuristic(const Site& site) {
  const Limits& limits = site.machine.limits;
  const RowLayout layout(site);
  const int64_t runs = typical(layout.length() / (layout.liesAlong ? layout.width : 1));
  if (limits.processor != 0) {
    const int team = layout.liesAlong ? powerOfTwoFor(runs / 4, std::max(limits.subgroup, 1)) : 1;
    return {.across = std::max(16 / team, 1), .team = team};
  }
  const int threads = powerOfTwoFor(256, limits.threads);
  if (reducesColumns(site, layout)) {  // A workgroup's row is 256 bytes or more, where the columns allow.
    const int across = powerOfTwoFor(typical(layout.count() / layout.width), layout.width == 1 ? 32 : 16);
    const int team = powerOfTwoFor(runs / 4, threads / across);
    return {.across = threads / team, .team = team};
  }
  const int neighbours = layout.liesAlong ? 1 : powerOfTwoFor(typical(layout.count()), 32);
  const int team = powerOfTwoFor((runs + 3) / 4, std::max(threads / neighbours, 1));
  return {.across = threads / team, .team = team};
}

std::vector<Schedule> candidates(const Site& /*site*/, const Schedule& s, const ir::Search& /*search*/) {
  Neighbours near{s};
  for (const int factor : {4, 2}) {
    near.found.push_back({.across = std::max(s.across / factor, 1), .team = s.team * factor});
    near.found.push_back({.across = s.across * factor, .team = std::max(s.team / factor, 1)});
  }
  near.vary({&Schedule::across});
  return near.found;
}

std::string traitsOf(const Site& site, const ir::Search& /*search*/) {
  return RowLayout(site).liesAlong ? " along" : " across";
}

}  // namespace

RowLayout::RowLayout(const Site& site) : shape(site.kernel[site.node().operands[0]].type.shape) {
  for (const int axis : memoryOrder(site.kernel, site.node().operands[0])) {
    const bool isReduced = std::ranges::count(site.node().attributes, Size(axis)) > 0;
    Axes& axes = isReduced ? reduced : kept;
    axes.push_back(axis);
    if (shape[axis] != 1) liesAlong = isReduced;
  }
  const int widest = vectorWidth(site.kernel, site.machine);
  const Size extent = liesAlong ? length() : count();
  for (width = widest; extent % width != 0;) width /= 2;
  if (liesAlong && extent.isConstant() && extent.constant() > widest && hasAlignedRows(site, *this, widest))
    width = widest;
}

Shape RowLayout::at(const Size& row, const Size& position) const {
  Shape coordinates(shape.size());
  for (const auto& [axes, flat] : {std::pair(&kept, &row), std::pair(&reduced, &position)}) {
    if (*flat == 0) continue;  // The extents may be 0 too.
    const Shape own = unflatten(*flat, pick(shape, *axes));
    for (size_t i = 0; i < own.size(); ++i) coordinates[(*axes)[i]] = own[i];
  }
  return coordinates;
}

extern constexpr KernelKind kRows{matches, lowerRows, kRequired, heuristic, candidates, traitsOf};

}  // namespace sol::gpu
