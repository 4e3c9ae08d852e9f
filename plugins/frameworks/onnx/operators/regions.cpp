// RoiAlign: bilinear samples on a grid in each bin of each region, pooled.
//
// The image is made channels-last first, so that each of a sample's four taps is one contiguous row of channels. A
// small fixed grid is unrolled into one kernel. Any other takes a loop, in which each step adds a block of 2 by 2
// samples to all bins, until the largest region's grid is covered.
#include <cmath>

#include "ir/library/control.h"
#include "plugins/frameworks/onnx/table.h"

namespace sol::onnx {
namespace {

using ir::Values;

constexpr int64_t kBlock = 2;
constexpr int64_t kLargestUnrolledGrid = 3;
// The most samples along one side of a bin. It bounds the loop, whatever a region's coordinates are.
constexpr int64_t kLargestGrid = 1024;

// The regions along the height or the width. The values are [regions, 1].
struct Side {
  Size pixels;
  Size bins;
  Value start;
  Value binSize;
  Value grid;  // The number of samples in a bin, as a float.

  Side inside(ir::Region& body) const {
    return {pixels, bins, body.capture(start), body.capture(binSize), body.capture(grid)};
  }
};

// One of the two pixels between which a sample lies, for each region and bin.
struct Tap {
  Value pixel;
  Value weight;
  Value isInGrid;
};

// For `count` samples of each bin, from the number `first` on.
std::vector<Tap> tapsOf(const Side& side, Value first, int64_t count) {
  ir::Graph& graph = *first.graph;
  const Value size = cast(extent(graph, side.pixels), first.dtype());
  const Value corner = side.start + cast(ramp(graph, side.bins, 1, 2), first.dtype()) * side.binSize;
  std::vector<Tap> taps;
  for (int64_t i = 0; i < count; ++i) {
    const Value sample = first + static_cast<double>(i);
    const Value position = corner + (sample + 0.5) * side.binSize / side.grid;
    const Value isInGrid = less(sample, side.grid);
    const Value counts = isInGrid & lessEqual(-1, position) & lessEqual(position, size);
    const Value clamped = select(counts, smaller(larger(position, 0), size - 1), 0);
    const Value below = floor(clamped);
    const auto add = [&](Value pixel, Value weight) {
      taps.push_back({cast(cast(pixel, DType::I32), DType::I64), select(counts, weight, 0), isInGrid});
    };
    add(below, 1 - (clamped - below));
    add(smaller(below + 1, size - 1), clamped - below);
  }
  return taps;
}

struct Pooling {
  Value image;    // [samples, height, width, channels]
  Value samples;  // [regions]
  Side rows;
  Side columns;
  bool takesMax;

  Shape shape() const { return {samples.shape()[0], rows.bins, columns.bins, image.shape()[3]}; }
  Value start() const { return broadcast(number(image, takesMax ? -HUGE_VAL : 0), shape()); }

  // Adds a square of samples to `pooled`. As in ONNX Runtime, the maximum is that of the weighted taps.
  Value withBlock(Value pooled, Value firstRow, Value firstColumn, int64_t count) const {
    const Shape all = shape();
    const auto down = [](Value x) { return unsqueezed(x, {2, 3}); };
    const auto across = [](Value x) { return unsqueezed(x, {1, 3}); };
    const std::vector<Tap> columnTaps = tapsOf(columns, firstColumn, count);
    for (const Tap& row : tapsOf(rows, firstRow, count)) {
      for (const Tap& column : columnTaps) {
        const Value read = gather(image, {broadcast(along(samples, 0, 4), all), broadcast(down(row.pixel), all),
                                          broadcast(across(column.pixel), all), iota(*image.graph, all, 3)});
        const Value term = read * (down(row.weight) * across(column.weight));
        pooled = takesMax ? select(down(row.isInGrid) & across(column.isInGrid), larger(pooled, term), pooled)
                          : pooled + term;
      }
    }
    return pooled;
  }

  Value inLoop() const {
    const auto widest = [](const Side& side) { return reshape(reduce(Op::ReduceMax, side.grid, {0}), {}); };
    const Values firsts{number(image, 0), number(image, 0), start()};
    ir::Region body;
    const Value row = body.addInput(firsts[0].node().type);
    const Value column = body.addInput(firsts[1].node().type);
    const Value pooled = body.addInput(firsts[2].node().type);
    const Pooling inner{body.argumentFor(image), body.capture(samples), rows.inside(body), columns.inside(body),
                        takesMax};
    const Value staysInRow = less(column + kBlock, body.capture(widest(columns)));
    const Value nextRow = select(staysInRow, row, row + kBlock);
    const Values outputs{less(nextRow, body.capture(widest(rows))), nextRow, select(staysInRow, column + kBlock, 0),
                         inner.withBlock(pooled, row, column, kBlock)};
    return addWhile(less(0, widest(rows)), firsts, body, outputs)[2];
  }
};

// A region is (left, top, right, bottom), and `column` is that of this side's start.
Side sideOf(Call& c, int column, const Size& pixels, int64_t bins, int64_t grid) {
  require(bins > 0, "its output's height and width must be positive");
  const std::string mode =
      c.version < 16 ? "output_half_pixel" : c.choice("coordinate_transformation_mode", "half_pixel output_half_pixel");
  const bool shifts = mode == "half_pixel";
  const Value corners = detached(cast(c[1], c[0].dtype())) * c.real("spatial_scale", 1) - (shifts ? 0.5 : 0);
  const Value start = slice(corners, 1, column, 1);
  const Value length = slice(corners, 1, column + 2, 1) - start;
  const Value binSize = (shifts ? length : larger(length, 1)) / static_cast<double>(bins);
  if (grid > 0) return {pixels, bins, start, binSize, broadcast(c.count(grid, start.dtype()), start.shape())};
  const Value wanted = select(less(0, binSize), ceiling(binSize), 0);
  const Value fits = lessEqual(wanted, kLargestGrid);
  c.check(fits);
  return {pixels, bins, start, binSize, select(fits, wanted, 0)};
}

Value alignRegions(Call& c) {
  const Value x = c[0];
  require(x.rank() == 4 && c.raw(1).rank() == 2 && c.raw(2).rank() == 1,
          "its image, its regions and their samples need four, two and one dimensions");
  const Size regions = c.raw(1).shape()[0];
  c.sizes.requireEqual(c.raw(1).shape()[1], 4);
  c.sizes.requireEqual(c.raw(2).shape()[0], regions);
  const int64_t grid = c.integer("sampling_ratio", 0);
  require(grid >= 0 && grid <= kLargestGrid, "its sampling_ratio is not from 0 to 1024");
  const Pooling pooling{make(Op::Pack, {permute(x, {0, 2, 3, 1})}), checkedIndex(c[2], x.shape()[0], false),
                        sideOf(c, 1, x.shape()[2], c.integer("output_height", 1), grid),
                        sideOf(c, 0, x.shape()[3], c.integer("output_width", 1), grid),
                        c.choice("mode", "avg max") == "max"};
  if (regions == 0) return permute(pooling.start(), {0, 3, 1, 2});
  const bool unrolls = grid > 0 && grid <= kLargestUnrolledGrid;
  require(unrolls || !c.tracked, "it has gradients only with a sampling_ratio from 1 to 3");
  const Value pooled =
      unrolls ? pooling.withBlock(pooling.start(), number(x, 0), number(x, 0), grid) : pooling.inLoop();
  const Value count = along(pooling.rows.grid * pooling.columns.grid, 0, 4);
  const Value result = pooling.takesMax ? select(less(0, count), pooled, 0) : pooled / larger(count, 1);
  return permute(make(Op::Pack, {result}), {0, 3, 1, 2});
}

}  // namespace

void addRegions(Operators& table) { table.define("RoiAlign", alignRegions); }

}  // namespace sol::onnx
