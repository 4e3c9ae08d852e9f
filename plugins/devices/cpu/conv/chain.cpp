// A chain of layers over images, computed depth-first so that the tensors between them stay in the L2 cache. In the
// terms of Halide (Ragan-Kelley et al., 2013), each stage is computed at the last one's bands, with a sliding window:
//
//   for each task's part of all images' rows
//     for each band of those rows, whose tensors take about `block` KiB
//       from the last stage to the first: find the rows of its input that it reads, and which of those are new
//       from the first stage to the last:
//         move the rows of its result that are read again to the top of its scratch memory
//         compute the new rows below them
//
// So only the halo at the start of a task is computed twice. A stage is an ordinary kernel for one thread (stages.h),
// which the chain calls as a function. Each element is computed as it would be without the chain.
#include "plugins/devices/cpu/conv/stages.h"
#include "plugins/devices/cpu/kinds.h"

namespace sol::cpu {
namespace {

// Bands have a multiple of this many rows, which is the height of the depthwise kernel's tiles.
constexpr int kBandUnit = 2;

Size floatsOfRow(const Kernel& kernel, NodeId image) {
  const Shape sizes = sizesOfImage(kernel, image);
  return sizes[2] * sizes[3];
}

// A stage need not prefetch the buffers that are in the cache already.
void dropPrefetches(ir::loop::Function& function, const std::function<bool(int buffer)>& isCached) {
  const auto isIdle = [&](int id) {
    const ir::loop::Instruction& in = function.instructions[id];
    return in.code == ir::loop::Code::Prefetch && in.buffer >= 0 && isCached(in.buffer);
  };
  for (ir::loop::Instruction& in : function.instructions) {
    std::erase_if(in.body, isIdle);
    std::erase_if(in.otherwise, isIdle);
  }
}

// A bound on a size whose factors are not negative, while its symbols lie between two sets of values. It is an upper
// bound if `towards` has the larger ones. A stage's scratch memory need not be largest for its largest band.
Size extremeOf(const Size& size, const Shape& towards, const Shape& away) {
  Size total = size.offset();
  for (const Size::Term& term : size.terms()) {
    const Shape& same = term.coefficient > 0 ? towards : away;
    const Shape& opposite = term.coefficient > 0 ? away : towards;
    const auto ofFactor = [&](const Size::Factor& atom) {
      if (atom->isLeaf()) return same.at(atom->id);
      const Size a = extremeOf(atom->a, same, opposite);
      if (atom->kind == Size::Atom::Kind::Div) return a / max(extremeOf(atom->b, opposite, same), 1);
      const Size b = extremeOf(atom->b, same, opposite);
      return atom->kind == Size::Atom::Kind::Min ? min(a, b) : max(a, b);
    };
    total = total + ir::product(ir::mapped(term.factors, ofFactor)) * term.coefficient;
  }
  return total;
}

class DepthFirst {
 public:
  DepthFirst(Builder& b, const Site& site, const Schedule& schedule)
      : b_(b),
        kernel_(site.kernel),
        machine_(site.machine),
        stages_(ChainStage::of(kernel_)),
        shape_(sizesOfImage(kernel_, stages_.back().result())),
        mostRows_(stages_.size()) {
    const Size fixed = layOut(1);
    const Size fitting = (int64_t{schedule.blockKiB} * 256 - fixed) / max(layOut(2) - fixed, 1) + 1;
    bandRows_ = min(max(fitting / kBandUnit, 1) * kBandUnit, shape_[1]);
    bandFloats_ = layOut(bandRows_);
  }

  Grid emit() {
    const Size rows = shape_[0] * shape_[1];
    const Size threads = threadsFor(machine_, work());
    // With an image for each task, a thread that is ahead can take over the work of another.
    const Size tasks = min(ceilDiv(shape_[0], threads) * threads, rows);
    const Size task = taskIndex(b_, tasks);
    const Size begin = boundary(b_, task, tasks, rows);
    const Size end = boundary(b_, task + 1, tasks, rows);
    b_.loop(b_.name(begin / shape_[1]), b_.name(ceilDiv(end, shape_[1])), 1, [&](const Size& image) {
      const Size top = image * shape_[1];
      slide(image, {b_.name(max(begin - top, 0)), b_.name(min(end - top, shape_[1]))});
    });
    return {tasks, bandFloats_ + stageFloats_};
  }

 private:
  // Variables for the rows of a stage's result that its scratch memory has.
  struct Held {
    Value begin;
    Value end;
  };

  // The position of the output that a node is, if it is one.
  std::optional<int> outputFor(NodeId id) const {
    const auto found = std::ranges::find(kernel_.outputs(), id, &ir::Port::node);
    return found == kernel_.outputs().end() ? std::nullopt : std::optional<int>(found - kernel_.outputs().begin());
  }

  // Places the stages' results in scratch memory, for bands of that many rows. Returns the floats that they take.
  Size layOut(Size rows) {
    Size floats;
    for (int i = static_cast<int>(stages_.size()) - 1; i >= 0; --i) {
      mostRows_[i] = rows;
      if (const NodeId result = stages_[i].result(); !outputFor(result)) {
        starts_[result] = floats;
        // Copies take whole vectors, and may go past the last row.
        floats = floats + (ceilDiv(rows * floatsOfRow(kernel_, result), kLine) + 1) * kLine;
      }
      rows = stages_[i].mostRowsRead(rows);
    }
    return floats;
  }

  // In vector operations.
  Size work() const {
    Size total;
    for (NodeId id = 0; id < kernel_.size(); ++id) {
      const Node& node = kernel_[id];
      if (node.op == Op::Conv || node.op == Op::Matmul)
        total = total + product(node.type.shape) * infoOf(node.op).cost(kernel_, node);
    }
    return total / (2 * int64_t{machine_.isa.lanes}) + product(shape_);
  }

  // Goes down some rows of one image, in nearly equal bands.
  void slide(const Size& image, const RowRange& rows) {
    std::vector<Held> held(stages_.size());
    for (Held& each : held) each = {b_.variable(b_.lower(0)), b_.variable(b_.lower(0))};
    const Size units = b_.name(ceilDiv(rows.end - rows.begin, kBandUnit));
    const Size bands = b_.name(ceilDiv(units, b_.name(ceilDiv(bandRows_, kBandUnit))));
    b_.loop(bands, [&](const Size& band) {
      const auto rowAt = [&](const Size& number) {
        return b_.name(min(rows.begin + boundary(b_, number, bands, units) * kBandUnit, rows.end));
      };
      produce(image, static_cast<int>(stages_.size()) - 1, {rowAt(band), rowAt(band + 1)}, held);
    });
  }

  // Makes those rows of a stage's result available.
  void produce(const Size& image, int number, const RowRange& wanted, const std::vector<Held>& held) {
    const ChainStage& stage = stages_[number];
    const bool slides = number + 1 < std::ssize(stages_) && stages_[number + 1].hasHalo();
    const RowRange fresh{slides ? keepHalo(stage.result(), wanted, held[number]) : wanted.begin, wanted.end};
    b_.branch(b_.less(fresh.begin, fresh.end), [&] {
      const RowRange read = stage.rowsRead(b_, fresh);
      if (number > 0) produce(image, number - 1, read, held);
      const auto pointerFor = [&](const ChainStage::Argument& argument) {
        using enum ChainStage::Argument::Part;
        if (argument.part == Whole) return pointerTo(b_, arrayOf(argument.node), 0);
        const Size& row = argument.part == RowsRead ? read.begin : fresh.begin;
        const Size width = floatsOfRow(kernel_, argument.node);
        if (!starts_.contains(argument.node))
          return pointerTo(b_, arrayOf(argument.node), (image * sizesOfImage(kernel_, argument.node)[1] + row) * width);
        return inScratch(starts_.at(argument.node) + (argument.part == RowsRead ? 0 : (row - wanted.begin) * width));
      };
      call(number, ir::mapped(stage.arguments(), pointerFor), stage.symbolsFor(image, read, fresh));
    });
  }

  // Moves the wanted rows that the last band has left in scratch memory to the top. Returns the first row after them.
  Size keepHalo(NodeId result, const RowRange& wanted, const Held& held) {
    const Size before = b_.name(b_.read(held.begin), Size::symbol(-1));
    const Size end = b_.name(max(b_.name(b_.read(held.end), Size::symbol(-1)), wanted.begin));
    const Size width = floatsOfRow(kernel_, result);
    const Size& start = starts_.at(result);
    const Size source = b_.name(start + (wanted.begin - before) * width);
    const int lanes = machine_.isa.lanes;
    b_.branch(b_.less(before, wanted.begin), [&] {
      const Size count = b_.name((end - wanted.begin) * width);
      forEachVector(b_, 0, count, count, lanes, [&](const Size& index, const Size& first, const Lanes& own) {
        store(b_, {ir::loop::kScratch, DType::F32}, start + index, own, loadScratch(b_, source + first, lanes));
      });
    });
    b_.assign(held.begin, b_.lower(wanted.begin));
    b_.assign(held.end, b_.lower(wanted.end));
    return end;
  }

  ir::loop::Array arrayOf(NodeId id) const {
    const std::optional<int> output = outputFor(id);
    return {output ? b_.inputs() + *output : positionOf(kernel_[id]), kernel_[id].type.dtype};
  }

  Value inScratch(const Size& offset) { return pointerTo(b_, {ir::loop::kScratch, DType::F32}, offset); }

  void call(int number, const std::vector<Value>& buffers, const Shape& symbols) {
    const ChainStage& stage = stages_[number];
    const Machine alone{machine_.isa, 1, false, machine_.pairsBFloat, machine_.bytes, true};
    const Site site(stage.kernel(), alone);
    const KernelKind& kind = kindOf(site);
    const Size& most = mostRows_[number];
    const Size rows = min(most.isConstant() ? max(most / kBandUnit, 1) * kBandUnit : kBandUnit,
                          sizesOfImage(kernel_, stage.result())[1]);
    const Kernel typical = stage.kernelFor(rows.isConstant() ? rows.constant() : kBandUnit);
    Builder callee(static_cast<int>(stage.kernel().inputs().size()));
    const Grid grid = kind.lower(callee, site, kind.scheduleOf({typical, alone}, ""));

    const Shape smallest = stage.symbolsFor(0, {0, 1}, {0, 1});
    const Shape largest = stage.symbolsFor(0, {0, stage.mostRowsRead(most)}, {0, most});
    stageFloats_ = max(stageFloats_, extremeOf(grid.scratchFloats, largest, smallest));
    ir::loop::Function function = callee.finish();
    dropPrefetches(function, [&](int buffer) { return b_[buffers.at(buffer).id].buffer == ir::loop::kScratch; });
    b_.loop(b_.name(grid.tasks.substitute([&](const Size::Atom& atom) { return symbols.at(atom.id); })),
            [&](const Size& task) { b_.call(function, task, inScratch(bandFloats_), buffers, symbols); });
  }

  static constexpr int64_t kLine = 16;

  Builder& b_;
  const Kernel& kernel_;
  const Machine& machine_;
  const std::vector<ChainStage> stages_;
  const Shape shape_;  // Of the last result, in the order of memory.
  Shape mostRows_;     // That each stage computes at a time.
  std::map<NodeId, Size> starts_;
  Size bandRows_;
  Size bandFloats_;
  Size stageFloats_;  // The stages' own scratch memory, which follows their results.
};

Grid lowerChain(Builder& b, const Site& site, const Schedule& schedule) { return DepthFirst(b, site, schedule).emit(); }

bool matches(const Site& site) {
  if (site.anchor < 0 || site.node().family() != ir::Family::Contraction) return false;
  return std::ranges::any_of(ir::axesBetween(site.anchor + 1, site.kernel.size()),
                             [&](NodeId id) { return isAnchor(site.kernel[id]); });
}

// A quarter of the L2 cache that such processors have.
Schedule heuristic(const Site& site) { return {.blockKiB = site.machine.isa.lanes == 16 ? 256 : 128}; }

std::vector<Schedule> candidates(const Site& /*site*/, const Schedule& centre, const ir::Search& /*search*/) {
  std::vector<Schedule> found;
  if (centre.blockKiB <= 2048) found.push_back({.blockKiB = centre.blockKiB * 2});
  if (centre.blockKiB >= 64) found.push_back({.blockKiB = centre.blockKiB / 2});
  return found;
}

std::string traitsOf(const Site& site, const ir::Search& /*search*/) {
  std::string traits = " chain";
  for (NodeId id = site.anchor + 1; id < site.kernel.size(); ++id) {
    const Node& node = site.kernel[id];
    if (isAnchor(node)) traits += fmt::format(" {} {}", infoOf(node.op).name, sizesOfImage(site.kernel, id)[3].text());
  }
  return traits;
}

constexpr std::array kChainKnobs{&Schedule::blockKiB};

}  // namespace

extern constexpr KernelKind kChain{matches, lowerChain, kChainKnobs, heuristic, candidates, traitsOf};

}  // namespace sol::cpu
