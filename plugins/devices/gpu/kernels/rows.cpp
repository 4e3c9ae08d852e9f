// Reductions, softmax and normalization. A row is all the elements that one reduction combines. A workgroup has
// `across` teams of `team` threads, and a team works on one row: each member combines some of its elements in
// registers, and the team then combines those results. A reduction with only a few long rows splits them among
// workgroups, and a second program combines the parts. A kernel may have several reductions of the same rows, which its
// team does one after another.
#include <algorithm>

#include "ir/library/layers.h"
#include "ir/loop/math.h"
#include "plugins/devices/gpu/lowering/lowering.h"

namespace sol::gpu {
namespace {

// How the operand of a reduction, a softmax or a normalisation lies.
struct RowLayout {
  explicit RowLayout(const Site& site) : shape(site.kernel[site.node().operands[0]].type.shape) {
    for (const int axis : memoryOrder(site.kernel, site.node().operands[0])) {
      const bool isReduced = std::ranges::count(site.node().attributes, Size(axis)) > 0;
      Axes& axes = isReduced ? reduced : kept;
      axes.push_back(axis);
      if (shape[axis] != 1) liesAlong = isReduced;
    }
    width = liesAlong && length() % 4 == 0 && isLight(site.kernel) ? 4 : 1;
  }

  Size count() const { return product(pick(shape, kept)); }
  Size length() const { return product(pick(shape, reduced)); }
  Size runs() const { return length() / width; }

  Shape shape;
  Axes kept;
  Axes reduced;
  bool liesAlong = true;  // Whether the innermost axis in memory is a reduced one.
  int width;              // The consecutive elements that a thread reads at a time, which are called a run.
};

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
        start_(layout.shape.size()) {
    const Shape kept = unflatten(own_.positions[0], pick(layout.shape, layout.kept));
    for (size_t i = 0; i < kept.size(); ++i) start_[layout.kept[i]] = kept[i];
  }

  // Combines a function of the elements of a reduction's operand.
  Value fold(const Node& node, Op op, const Size& begin, const Size& end,
             const std::function<Value(Value)>& term) const {
    const auto add = [&](const Size& run, Value total) {
      for (const Shape& at : elementsOf(run)) total = compute(op, {total, term(element(node, at))});
      return total;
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
      } else if (node.family() == ir::Family::Reduction) {
        known_[id] = [total = fold(node, combinerOf(node.op))](const Shape&) { return total; };
      }
    }
    const std::vector<int> ofElements = ir::loop::outputsOf(kernel_, layout_.shape);
    const auto writeRun = [&](const Size& run) {
      const std::vector<Cell> cells = mapped(elementsOf(run), [](const Shape& at) { return Cell{at}; });
      writeCells(b_, kernel_, ofElements, cells, given());
    };
    if (!ofElements.empty()) when(b_, own_.inside[0], [&] { teams_.visit(group_, 0, layout_.runs(), writeRun); });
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

  Value fold(const Node& node, Op op, const std::function<Value(Value)>& term = std::identity()) const {
    return fold(node, op, 0, layout_.runs(), term);
  }

  void softmax(NodeId id) {
    const Node& node = kernel_[id];
    const Value peak = fold(node, Op::Max);
    const auto weight = [=](Value x) { return ir::loop::elementwise(Op::Exp, {x - peak}); };
    const Value scale = b_.real(1) / fold(node, Op::Add, weight);
    known_[id] = [=, this, &node](const Shape& at) { return weight(element(node, at)) * scale; };
  }

  // Data far from zero must not cancel, and a constant row must give zeros even with a tiny epsilon. So all is relative
  // to the row's first element, and the variance is taken around the mean in a pass of its own.
  void normalize(NodeId id) {
    const Node& node = kernel_[id];
    const Value count = cast(b_.lower(layout_.length()), b_.working());
    const Value epsilon = elementOf(b_, kernel_, node.operands[1], {}, {});
    const Value origin = element(node, start_, {.mayStray = !provablyLess(0, layout_.length())});
    const Value mean = fold(node, Op::Add, [&](Value x) { return x - origin; }) / count;
    const auto centred = [=](Value x) { return x - origin - mean; };
    const Value shrink =
        select(less(b_.real(ir::kFarMean), compute(Op::Abs, {mean})), b_.real(ir::kScaleOfFarRows), b_.real(1));
    const Value squares = fold(node, Op::Add, [&](Value x) { return centred(x) * shrink * (centred(x) * shrink); });
    const Value scale = shrink / compute(Op::Sqrt, {squares / count + epsilon * shrink * shrink});
    known_[id] = [=, this, &node](const Shape& at) { return centred(element(node, at)) * scale; };
  }

  std::vector<Shape> elementsOf(const Size& run) const {
    std::vector<Shape> elements(layout_.width, start_);
    const Size named = b_.name(run, layout_.runs());
    for (int i = 0; i < layout_.width; ++i) {
      const Shape inner = unflatten(named * layout_.width + i, pick(layout_.shape, layout_.reduced));
      for (size_t axis = 0; axis < inner.size(); ++axis) elements[i][layout_.reduced[axis]] = inner[axis];
    }
    return elements;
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
    const Size runs = b.name(ceilDiv(layout.runs(), count));
    const Row row(group, out, layout, teams, item);
    const Value partial =
        row.fold(node, op, split * runs, b.name(min(split * runs + runs, layout.runs())), std::identity());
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
  const RowLayout layout(out);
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
  if (anchors > 1 || !givesOneForEachRow) return whole();
  const Size splits = min(layout.runs() / (kLeastSteps * teams.size), kEnoughGroups / max(groups, 1));
  out.either(splits, 2, whole, [&] { reduceSplit(out, layout, teams, splits); });
}

bool matches(const Site& site) { return site.node().family() == ir::Family::Reduction; }

constexpr std::array kRequired{&Schedule::across, &Schedule::team};

Schedule heuristic(const Site& site) {
  const Limits& limits = site.machine.limits;
  const RowLayout layout(site);
  const int64_t runs = typical(layout.runs());
  if (limits.processor != 0) {
    const int team = layout.liesAlong ? powerOfTwoFor(runs / 4, std::max(limits.subgroup, 1)) : 1;
    return {.across = std::max(16 / team, 1), .team = team};
  }
  const int threads = powerOfTwoFor(256, limits.threads);
  const int neighbours = layout.liesAlong ? 1 : powerOfTwoFor(typical(layout.count()), 32);
  const int team = powerOfTwoFor(runs / 4, std::max(threads / neighbours, 1));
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

extern constexpr KernelKind kRows{matches, lowerRows, kRequired, heuristic, candidates, traitsOf};

}  // namespace sol::gpu
