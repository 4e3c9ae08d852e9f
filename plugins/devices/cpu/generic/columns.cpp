// Sums down the columns of a tensor whose innermost axis stays, as batch norm's are in channels-last layout. It reads
// memory in order, and keeps a sum for each column in the L1 cache.
//
//   for each position along the other axes that stay, and each task's share of the columns
//     for each pass: the first has all sums that need no other, and a later one finds its rows in the cache
//       for each row, and each vector of columns: add the terms, and in the last pass store the outputs for each
//       element compute what the next pass reads for each column
//     store the outputs for each column
#include <algorithm>

#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {
namespace {

// A longer sum is made of partial sums of this many rows, which are added in float64.
constexpr int64_t kPartialRows = 128;
// The most vectors of columns that a task takes at a time.
constexpr int64_t kMostVectors = 64;
constexpr int kLineFloats = 16;

// The axes of the summed tensor, in the order in which the output lies.
struct Axial {
  explicit Axial(const Site& site) : shape(site.kernel[site.node().operands[0]].type.shape) {
    for (const int axis : site.kernel.outputs().front().order) {
      Axes& axes = std::ranges::count(site.node().attributes, Size(axis)) > 0 ? reduced : kept;
      if (shape[axis] != 1) axes.push_back(axis);
    }
    if (kept.empty()) return;
    along = kept.back();
    kept.pop_back();
  }

  const Shape& shape;
  Axes reduced;
  Axes kept;
  int along = -1;  // The columns' own.
};

// For each node, the passes that it waits for.
std::vector<int> levelsOf(const Kernel& kernel) {
  std::vector<int> levels(kernel.size());
  for (NodeId id = 0; id < kernel.size(); ++id) {
    for (const NodeId operand : kernel[id].operands) levels[id] = std::max(levels[id], levels[operand]);
    if (isAnchor(kernel[id])) ++levels[id];
  }
  return levels;
}

class Columns {
 public:
  Columns(Builder& b, const Site& site)
      : b_(b),
        kernel_(site.kernel),
        machine_(site.machine),
        axes_(site),
        lanes_(machine_.isa.lanes),
        length_(product(pick(axes_.shape, axes_.reduced))),
        columns_(axes_.shape[axes_.along]),
        levels_(levelsOf(kernel_)),
        ofElements_(ir::loop::outputsOf(kernel_, axes_.shape)),
        ofColumns_(ir::loop::outputsOf(kernel_, site.node().type.shape)) {
    for (NodeId id = 0; id < kernel_.size(); ++id) {
      const Node& node = kernel_[id];
      if (isAnchor(node)) sums_.push_back(id);
      const bool isSpread = node.op == Op::Broadcast && levels_[id] > 0 && node.type.dtype == b.working();
      const NodeId own = isSpread ? node.operands[0] : id;
      if (isSpread || isAnchor(node)) slots_.emplace(own, std::ssize(slots_) * 3 * kMostVectors * lanes_);
    }
    passes_ = std::ranges::max(levels_);
    for (const int output : ofElements_) passes_ = std::max(passes_, levels_[kernel_.outputs()[output].node] + 1);
  }

  Grid emit() {
    const Size positions = product(pick(axes_.shape, axes_.kept));
    const Size vectors = ceilDiv(columns_, lanes_);
    const Size threads = threadsFor(machine_, positions * vectors * length_ * (operationsIn(kernel_) / 4 + 2));
    // Threads divide the columns only if the positions are too few to share fairly. They never share a cache line.
    const int granule = std::max(kLineFloats / lanes_, 1);
    const Size granules = ceilDiv(vectors, granule);
    const Size ways = ceilDiv(threads, max(min(positions / 4, threads), 1));
    const Size shares = min(ceilDiv(ceilDiv(granules, kMostVectors / granule), ways) * ways, granules);
    const Size units = positions * shares;
    const Size tasks = min(threads, units);
    const Size task = taskIndex(b_, tasks);
    b_.loop(boundary(b_, task, tasks, units), boundary(b_, task + 1, tasks, units), 1, [&](const Size& unit) {
      const Shape own = unflatten(unit, Shape{b_.name(shares), b_.name(positions)});
      corner_ = Shape(axes_.shape.size());
      place(corner_, axes_.shape, axes_.kept, b_.name(own[1], positions));
      begin_ = boundary(b_, own[0], shares, granules) * granule * lanes_;
      end_ = b_.name(min(boundary(b_, own[0] + 1, shares, granules) * granule * lanes_, columns_));
      for (int pass = 0; pass < passes_; ++pass) walk(pass);
      forEachColumn(corner_, [&](const Shape& at, const Size& column, const Lanes& lanes) {
        writeOutputs(b_, kernel_, ofColumns_, at, lanes, given(column, passes_));
      });
    });
    return {tasks, std::ssize(slots_) * 3 * kMostVectors * lanes_};
  }

 private:
  // `column` counts from the task's first.
  using Visit = std::function<void(const Shape& coordinates, const Size& column, const Lanes& lanes)>;

  void forEachColumn(Shape at, const Visit& body) {
    forEachVector(b_, begin_, end_, columns_, lanes_, [&](const Size& index, const Size& first, const Lanes& lanes) {
      at[axes_.along] = index;
      body(at, first - begin_, lanes);
    });
  }

  // What is known of these columns after that many passes.
  ir::loop::Given given(const Size& column, int level) const {
    return [=, this](NodeId id, const Shape&) -> std::optional<Value> {
      if (!slots_.contains(id) || levels_[id] > level) return std::nullopt;
      return loadScratch(b_, slots_.at(id) + column, lanes_);
    };
  }

  // A sum's total lies after its partial sum.
  ir::loop::Address totalOf(NodeId sum, const Size& column) const {
    const int64_t floats = slots_.at(sum) + kMostVectors * lanes_;
    const int64_t first = floats * bytesOf(b_.working()) / bytesOf(DType::F64);
    return {{ir::loop::kScratch, DType::F64, first + kMostVectors * lanes_},
            first + column + b_.consecutive(0, lanes_, lanes_)};
  }

  void walk(int pass) {
    std::vector<NodeId> sums = sums_;
    std::erase_if(sums, [&](NodeId id) { return levels_[id] != pass + 1; });
    const bool isLong = !provablyLess(length_, 2 * kPartialRows + 1);
    const auto forEachSum = [&](const std::function<void(const Size& slot, const ir::loop::Address& total)>& body) {
      b_.loop(0, end_ - begin_, lanes_, [&](const Size& column) {
        for (const NodeId sum : sums) body(slots_.at(sum) + column, totalOf(sum, column));
      });
    };
    const Value zeros = splat(b_.real(0), lanes_);
    forEachSum([&](const Size& slot, const ir::loop::Address& total) {
      storeScratch(b_, slot, zeros);
      if (isLong) store(b_, total.array, total.offset, {lanes_}, cast(zeros, DType::F64));
    });
    b_.loop(0, length_, isLong ? kPartialRows : 2 * kPartialRows, [&](const Size& first) {
      b_.loop(first, isLong ? min(first + kPartialRows, length_) : length_, 1,
              [&](const Size& row) { addRow(pass, sums, b_.name(row, length_)); });
      if (!isLong) return;
      forEachSum([&](const Size& slot, const ir::loop::Address& total) {
        const Value whole =
            load(b_, total.array, total.offset, {lanes_}) + cast(loadScratch(b_, slot, lanes_), DType::F64);
        store(b_, total.array, total.offset, {lanes_}, whole);
        storeScratch(b_, slot, select(b_.less(first + kPartialRows, length_), zeros, cast(whole, b_.working())));
      });
    });
    forEachColumn(corner_, [&](const Shape& at, const Size& column, const Lanes& lanes) {
      for (const auto& [id, slot] : slots_) {
        if (levels_[id] != pass + 1 || isAnchor(kernel_[id])) continue;
        const auto others = [&, own = id, known = given(column, pass + 1)](NodeId node, const Shape& where) {
          return node == own ? std::nullopt : known(node, where);
        };
        storeScratch(b_, slot + column, splat(elementOf(b_, kernel_, id, at, lanes, others), lanes_));
      }
    });
  }

  void addRow(int pass, const std::vector<NodeId>& sums, const Size& row) {
    Shape coordinates = corner_;
    place(coordinates, axes_.shape, axes_.reduced, row);
    const std::vector<int> outputs = pass + 1 == passes_ ? ofElements_ : std::vector<int>();
    forEachColumn(coordinates, [&](const Shape& at, const Size& column, const Lanes& lanes) {
      std::map<NodeId, Value> done;
      const auto known = [&, ofColumns = given(column, pass)](NodeId id, const Shape& where) {
        return done.contains(id) && where == at ? done.at(id) : ofColumns(id, where);
      };
      const std::vector<Value> values = ir::loop::outputElements(b_, kernel_, outputs, at, lanes, known);
      for (size_t i = 0; i < outputs.size(); ++i) done.emplace(kernel_.outputs()[outputs[i]].node, values[i]);
      for (const NodeId sum : sums) {
        const NodeId operand = kernel_[sum].operands[0];
        const Value term = done.emplace(operand, elementOf(b_, kernel_, operand, at, lanes, known)).first->second;
        const Size slot = slots_.at(sum) + column;
        storeScratch(b_, slot, loadScratch(b_, slot, lanes_) + lanes.fill(term, b_.real(0)));
      }
      for (size_t i = 0; i < outputs.size(); ++i) writeResult(b_, kernel_, outputs[i], at, lanes, values[i]);
    });
  }

  Builder& b_;
  const Kernel& kernel_;
  const Machine& machine_;
  const Axial axes_;
  const int lanes_;
  const Size length_;
  const Size columns_;
  const std::vector<int> levels_;
  const std::vector<int> ofElements_;  // The outputs with a value for each element.
  const std::vector<int> ofColumns_;
  std::vector<NodeId> sums_;
  // Where the sums lie in scratch memory, and what is computed from them for later passes.
  std::map<NodeId, int64_t> slots_;
  int passes_;
  // The position and the columns in hand.
  Shape corner_;
  Size begin_;
  Size end_;
};

// With one vector of columns, or a few rows, the sums are better kept in registers.
bool matches(const Site& site) {
  constexpr int64_t kFewestRows = 8;
  const Kernel& kernel = site.kernel;
  const Node& node = site.node();
  if (node.op != Op::ReduceSum || !isFloat(node.type.dtype)) return false;
  for (NodeId id = 0; id < kernel.size(); ++id) {
    if (isAnchor(kernel[id]) && (kernel[id].op != Op::ReduceSum || kernel[id].type != node.type)) return false;
  }
  const Axial axes(site);
  const int lanes = site.machine.isa.lanes;
  if (axes.along < 0 || provablyLess(axes.shape[axes.along], lanes + 1)) return false;
  if (axes.reduced.empty() || provablyLess(product(pick(axes.shape, axes.reduced)), kFewestRows)) return false;
  const auto gathersAlong = [&](int axis) {
    Axes others = ir::axesBetween(0, static_cast<int>(axes.shape.size()));
    std::erase(others, axis);
    const auto read = [&](Builder& b) {
      Sweep{axes.shape, others, {axis}, lanes}.sample(
          b, [&](const Shape& at, const Lanes& all) { elementOf(b, kernel, node.operands[0], at, all); });
    };
    return ir::loop::probe(read).irregular > 0;
  };
  return !gathersAlong(axes.along) && gathersAlong(axes.reduced.back());
}

Grid lower(Builder& b, const Site& site, const Schedule& /*schedule*/) { return Columns(b, site).emit(); }

}  // namespace

extern constexpr KernelKind kColumns{matches, lower};

}  // namespace sol::cpu
