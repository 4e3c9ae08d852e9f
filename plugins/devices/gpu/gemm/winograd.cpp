// Convolution by Winograd's F(2 x 2, 3 x 3), from Lavin and Gray, "Fast Algorithms for Convolutional Neural Networks"
// (2016). Four programs pass their results through scratch memory:
//
//   transform each 3 x 3 filter to 16 points
//   transform each 4 x 4 tile of the input (a "patch") to 16 points
//   at each point, a GEMM of [tiles, channels] x [channels, features] (tiles.cpp)
//   transform each tile's products back to 2 x 2 outputs, and apply the epilogue
#include <cmath>

#include "ir/core/texture.h"
#include "plugins/devices/gpu/gemm/contraction.h"

namespace sol::gpu {
namespace {

constexpr int kPoints = 16;
// Larger launches use the implicit GEMM.
constexpr int64_t kMostScratchElements = 1 << 28;

Values ofFilter(const Values& g) {
  const Value half = number(g[0], 0.5);
  return {g[0], (g[0] + g[2] + g[1]) * half, (g[0] + g[2] - g[1]) * half, g[2]};
}
Values ofPatch(const Values& d) { return {d[0] - d[2], d[1] + d[2], d[2] - d[1], d[1] - d[3]}; }
Values ofProducts(const Values& m) { return {m[0] + m[1] + m[2], m[1] - m[2] - m[3]}; }

// Applies a transform along both axes of a square with `side` rows. The result is row-major.
Values transformed(int side, Values (*transform)(const Values&), const std::function<Value(int, int)>& element) {
  std::vector<Values> columns;
  for (int x = 0; x < side; ++x) {
    Values column;
    column.reserve(side);
    for (int y = 0; y < side; ++y) column.push_back(element(y, x));
    columns.push_back(transform(column));
  }
  Values result;
  for (size_t y = 0; y < columns.front().size(); ++y) {
    Values row;
    row.reserve(side);
    for (const Values& column : columns) row.push_back(column[y]);
    for (const Value x : transform(row)) result.push_back(x);
  }
  return result;
}

class Winograd {
 public:
  explicit Winograd(Lowering& out)
      : out_(out),
        kernel_(out.kernel),
        node_(out.node()),
        patches_{node_.type.shape[0], ceilDiv(node_.type.shape[2], 2), ceilDiv(node_.type.shape[3], 2)},
        count_(product(patches_)),
        channels_(kernel_[node_.operands[1]].type.shape[1]),
        features_(node_.type.shape[1]) {}

  Size elements() const { return (channels_ * features_ + count_ * (channels_ + features_)) * kPoints; }

  void lower() {
    memory_ = out_.scratch(DType::F32, elements());
    memory_.steady = true;  // Each program writes another part than it reads.
    out_.addThreads(channels_ * features_, [&](Builder& b, const Size& item) { transformFilter(b, item); });
    out_.addThreads(count_ * channels_, [&](Builder& b, const Size& item) { transformPatch(b, item); });
    lowerTiles(out_, products());
    const int width = kernel_.outputs().front().texture > 0 ? ir::kTexel : 1;
    out_.addThreads(count_ * ceilDiv(features_, width), [&](Builder& b, const Size& item) { finish(b, item, width); });
  }

 private:
  Size filterAt(const Size& point, const Size& channel, const Size& feature) const {
    return (point * channels_ + channel) * features_ + feature;
  }
  Size patchAt(const Size& point, const Size& patch, const Size& channel) const {
    return filterAt(kPoints, 0, 0) + (point * count_ + patch) * channels_ + channel;
  }
  Size productAt(const Size& point, const Size& patch, const Size& feature) const {
    return patchAt(kPoints, 0, 0) + (point * count_ + patch) * features_ + feature;
  }

  void transformFilter(Builder& b, const Size& item) const {
    const Shape at = place(b, item, {channels_, features_});
    const Values points = transformed(
        3, ofFilter, [&](int y, int x) { return elementOf(b, kernel_, node_.operands[1], {at[1], at[0], y, x}, {}); });
    for (int i = 0; i < kPoints; ++i) store(b, memory_, filterAt(i, at[0], at[1]), {}, points[i]);
  }

  void transformPatch(Builder& b, const Size& item) const {
    const Shape at = place(b, item, {count_, channels_});
    const Shape patch = place(b, at[0], patches_);
    const Shape& image = kernel_[node_.operands[0]].type.shape;
    const Shape padding = windowOf(kernel_, node_).padding;
    const Values points = transformed(4, ofPatch, [&](int y, int x) {
      const Shape source{patch[0], at[1], patch[1] * 2 + y - padding[0], patch[2] * 2 + x - padding[1]};
      Lanes live;
      for (const int axis : {2, 3}) {
        if (!provablyNonNegative(source[axis])) live = live.where(b.less(-1, source[axis]));
        if (const Condition inside = below(b, source[axis], image[axis])) live = live.where(*inside);
      }
      return live.fill(elementOf(b, kernel_, node_.operands[0], source, live), b.real(0));
    });
    for (int i = 0; i < kPoints; ++i) store(b, memory_, patchAt(i, at[0], at[1]), {}, points[i]);
  }

  Contraction products() const {
    const auto ofPatches = [this](Builder& b, const Size& point, const Size& patch, const Shape& step,
                                  const Lanes& lanes) {
      return load(b, memory_, patchAt(point, patch, step[0]), lanes);
    };
    const auto ofFilters = [this](Builder& b, const Size& point, const Size& feature, const Shape& step,
                                  const Lanes& lanes) {
      return load(b, memory_, filterAt(point, step[0], feature), lanes);
    };
    const auto write = [this](Builder& b, const std::vector<Cell>& cells) {
      storeCells(b, cells, [&](const Cell& cell) {
        return std::vector{std::pair(ir::loop::Address{memory_, productAt(cell.at[0], cell.at[1], cell.at[2])},
                                     cell.anchor.value_or(b.real(0)))};
      });
    };
    return {DType::F32, kPoints, {channels_}, {count_, true, ofPatches}, {features_, false, ofFilters}, write};
  }

  void finish(Builder& b, const Size& item, int width) const {
    const Shape at = place(b, item, {count_, ceilDiv(features_, width)});
    const Shape patch = place(b, at[0], patches_);
    const Run features = runOf(b, at[1], width, features_);
    std::vector<Values> results;
    for (const Size& feature : features.positions) {
      results.push_back(transformed(
          4, ofProducts, [&](int y, int x) { return load(b, memory_, productAt(y * 4 + x, at[0], feature), {}); }));
    }
    b.loop(4, [&](const Size& pixel) {
      const Run y = runOf(b, patch[1] * 2 + pixel / 2, 1, node_.type.shape[2]);
      const Run x = runOf(b, patch[2] * 2 + b.name(pixel % 2, 2), 1, node_.type.shape[3]);
      std::vector<Cell> cells;
      for (int i = 0; i < width; ++i) {
        const Shape where{patch[0], features.positions[i], y.positions[0], x.positions[0]};
        Value sum = results[i][0];
        for (int other = 1; other < 4; ++other) sum = select(b.less(pixel, other), sum, results[i][other]);
        // The transforms spread an infinity or a NaN to pixels whose windows do not hold it.
        const Value kept = b.variable(sum);
        b.branch(less(compute(Op::Abs, {sum}), b.real(HUGE_VAL)), {},
                 [&] { b.assign(kept, elementOf(b, kernel_, out_.anchor, where, {})); });
        cells.push_back({where, b.read(kept), both(y.inside[0], x.inside[0])});
      }
      writeCells(b, kernel_, cells);
    });
  }

  Lowering& out_;
  const Kernel& kernel_;
  const Node& node_;
  Shape patches_;
  Size count_;
  Size channels_;
  Size features_;
  Array memory_{};
};

}  // namespace

bool allowsWinograd(const Site& site) {
  const Node& node = site.node();
  if (!site.machine.allows(kConvNonDeterministic) || node.op != Op::Conv || node.type.dtype != DType::F32 ||
      ir::ConvView{node}.groups() != 1)
    return false;
  const ir::Window window = windowOf(site.kernel, node);
  return window.extents == Shape{3, 3} && window.strides == Shape{1, 1} && window.dilations == Shape{1, 1};
}

void lowerWinograd(Lowering& out) {
  if (!allowsWinograd(out) || out.schedule.mma != 0) fail(SOL_INVALID, "Winograd's method does not suit the kernel");
  Winograd way(out);
  out.either(way.elements(), kMostScratchElements, [&] { way.lower(); }, [&] { lowerTiles(out, contractionOf(out)); });
}

}  // namespace sol::gpu
