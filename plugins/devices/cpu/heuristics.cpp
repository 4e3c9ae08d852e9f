#include "plugins/devices/cpu/heuristics.h"

#include <algorithm>
#include <cmath>

#include "plugins/devices/cpu/pairs.h"
#include "plugins/devices/cpu/panels.h"

namespace sol::cpu {
namespace {

constexpr int64_t kPixelsWorthABlock = 192;
// With fewer pixels than this, a thread would wait for its weights to come from memory.
constexpr int kPixelsWorthAThread = 80;
constexpr int64_t kMostDepthwiseTaps = 81;
constexpr int64_t kChannelsWorthTransforming = 32;

double roundedUp(double count, double unit) { return std::ceil(count / unit) * unit; }

// Register tiles as rows and vectors, the usual best first. Each leaves registers for one line of the panel and a
// scalar.
Tiles pixelTiles(const Isa& isa) {
  if (isa.registers == 32) return {{6, 4}, {8, 3}, {12, 2}, {4, 5}, {8, 2}};
  return {{6, 2}, {4, 3}, {5, 2}};
}

Schedule forPixelLanes(const Kernel& kernel, NodeId anchor, const Machine& machine) {
  const auto [rows, vectors] = pixelTiles(machine.isa).front();
  // A block holds 128 columns, and fills less than half of the L2 cache that such processors have.
  const int depth = machine.isa.lanes == 16 ? 768 : 384;
  Schedule schedule{rows, vectors, depth, depth / 2, 1};
  if (kernel[anchor].op == Op::Attention || kernel[anchor].op == Op::AttentionGradient) return schedule;
  // Dividing the rows makes each thread pack all columns, and dividing the columns makes each read all weights. So
  // divide whichever is longer.
  const int64_t share = Product(kernel, anchor).rows().nominal() / (vectors * machine.isa.lanes * machine.threads);
  schedule.share = static_cast<int>(std::clamp<int64_t>(share, 2, kNever));
  return schedule;
}

// What decides the schedule of a product whose lanes run over its features.
struct Extents {
  double pixels;  // Or Winograd's tiles.
  double vectors;
};

Extents extentsOf(const Product& product, const Machine& machine, bool winograd) {
  Size pixels = product.columns();
  if (winograd) {
    const Shape& out = product.node().type.shape;
    pixels = out[0] * ceilDiv(out[2], 7 - product.taps()[0]) * ceilDiv(out[3], 7 - product.taps()[1]);
  }
  // A variable number of tokens or size of picture says nothing, so a common one stands in.
  const bool unknown = !product.columns().isConstant() && smallest(product.columns()) < 4;
  const int64_t side = winograd ? 24 / (7 - product.taps()[0].constant()) : product.taps().size() > 1 ? 24 : 12;
  const auto count = static_cast<double>(unknown ? side * side : std::max<int64_t>(smallest(pixels), 1));
  const auto features =
      static_cast<double>(product.rows().isConstant() ? std::max<int64_t>(product.rows().constant(), 1) : 768);
  return {count, std::ceil(features / machine.isa.lanes)};
}

// Register tiles for lanes over features, by the time that the busiest thread is expected to take.
Tiles rankedTiles(const Extents& e, const Machine& machine, bool winograd) {
  const int pixelThreads = std::clamp(static_cast<int>(e.pixels / kPixelsWorthAThread), 1, machine.threads);
  const auto cost = [&](std::pair<int, int> tile) {
    const auto [rows, vectors] = tile;
    const double panels = std::ceil(e.vectors / vectors);
    const double panelThreads = std::min(std::floor(1.0 * machine.threads / pixelThreads), panels);
    const double pixels = std::ceil(e.pixels / std::floor(machine.threads / panelThreads));
    const double whole = std::floor(pixels / rows) * rows;
    const double done = winograd ? roundedUp(pixels, rows) : whole + 1.5 * roundedUp(pixels - whole, 2);
    // Loads compete with the arithmetic, and those of weights come from the L2 cache.
    const double loads = (0.2 * rows + 0.5 * vectors) / (rows * vectors);
    const double stalls = std::max(10.0 / (rows * vectors), 1.0);
    return std::ceil(panels / panelThreads) * vectors * done * (1 + loads) * stalls;
  };
  // Rows may lie a multiple of 4 KiB apart, and then share the eight ways of one set of the L1 cache.
  Tiles tiles;
  for (int vectors = 1; vectors <= 6; ++vectors) {
    const int most = std::min((machine.isa.registers - vectors - 1) / vectors, vectors == 1 ? 12 : 8);
    for (int rows = std::max(most - (winograd ? 4 : 2), 4); rows <= most; ++rows) tiles.emplace_back(rows, vectors);
  }
  std::ranges::stable_sort(tiles, {}, cost);
  return tiles;
}

Schedule forFeatureLanes(const Product& product, const Machine& machine, bool winograd) {
  const Extents extents = extentsOf(product, machine, winograd);
  const auto [rows, vectors] = rankedTiles(extents, machine, winograd).front();
  // A portion of the weights takes a quarter of the L2 cache that such processors have, and so does the next.
  const int portionKiB = machine.isa.lanes == 16 ? 256 : 128;
  const int depth = portionKiB * 256 / (vectors * machine.isa.lanes);
  // A block's pixels must be enough to pay for fetching all the weights. Those that are copied should fit the L2 cache.
  const Size strides =
      product.node().op == Op::Conv ? ir::product(windowOf(product.kernel(), product.node()).strides) : 1;
  // They are copied in whole lines, which in three dimensions are planes.
  const int64_t line =
      product.taps().size() > 1 ? ir::product(std::span(product.node().type.shape).subspan(3)).nominal() : 1;
  const int64_t enough =
      std::min<int64_t>(std::max(kPixelsWorthABlock, line) * (product.channels() * strides).nominal() / 256, 8192);
  const int block = winograd ? 384 : std::max(ir::product(product.taps()) == 1 ? 1024 : 256, static_cast<int>(enough));
  return {rows, vectors, depth, block, kPixelsWorthAThread, winograd};
}

// Whether its products, with the transforms of inputs, filters and outputs, are fewer than the definition's.
bool gainsByWinograd(const Product& product, const Machine& machine) {
  const Extents direct = extentsOf(product, machine, false);
  const Extents tiled = extentsOf(product, machine, true);
  const auto channels = static_cast<double>(product.channels().nominal());
  // Each thread transforms its own filters and its own inputs.
  const double featureThreads =
      std::min(std::floor(machine.threads / std::clamp(tiled.pixels / kPixelsWorthAThread, 1.0, 1.0 * machine.threads)),
               tiled.vectors);
  const double ownTiles = tiled.pixels / std::floor(machine.threads / featureThreads);
  const double each =
      36 * (1 + 10 / ownTiles) + 400 / channels + 400 * featureThreads / (tiled.vectors * machine.isa.lanes);
  return 1.2 * tiled.pixels * each < direct.pixels * static_cast<double>(ir::product(product.taps()).constant());
}

// As height and width. A tile's sums and the weights of its lines share the registers.
Tiles depthwiseTiles(const Node& node, const ir::Window& window, const Isa& isa) {
  if (node.type.rank() == 3) return {{1, 8}, {1, 6}, {1, 12}};
  const auto cost = [&](std::pair<int, int> tile) {
    double loads = 1;
    double waste = 1;
    for (const auto& [axis, outputs] : {std::pair(0, tile.first), std::pair(1, tile.second)}) {
      const Size reach =
          min(window.strides[axis] * (outputs - 1) + window.extents[axis], window.extents[axis] * outputs);
      loads *= static_cast<double>(reach.constant()) / outputs;
      if (const Size& extent = node.type.shape[axis + 2]; extent.isConstant() && extent != 0) {
        const auto count = static_cast<double>(extent.constant());
        waste *= axis == 0 ? roundedUp(count, outputs) / count : std::sqrt(roundedUp(count, outputs) / count);
      }
    }
    const auto taps = static_cast<double>(product(window.extents).constant());
    return waste * (taps * (1 + 1.0 / tile.second) + 3 * loads) * std::max(8.0 / (tile.first * tile.second), 1.0);
  };
  Tiles tiles;
  for (int height = 1; height <= 2; ++height) {
    for (int width = 2; width <= 8; ++width) {
      if (height == 1 || height * (width + window.extents[1].constant()) < isa.registers)
        tiles.emplace_back(height, width);
    }
  }
  std::ranges::stable_sort(tiles, {}, cost);
  return tiles;
}

// Lanes over pixels would gather each tap of such an input, which costs more than scattering the output.
bool readsChannelsLast(const Product& product) {
  if (product.node().op != Op::Conv || ir::product(product.taps()) == 1 || provablyLess(product.channels(), 8))
    return false;
  Shape at(product.node().type.shape.size());
  const auto first = ir::loop::addressOf(product.kernel(), product.node().operands[0], at);
  at[1] = 1;
  const auto second = ir::loop::addressOf(product.kernel(), product.node().operands[0], at);
  return first && second && second->offset - first->offset == 1;
}

// Narrow weights lie in blocks by chance, as those of a backward pass do. That is no reason to scatter an output whose
// pixels lie as the input's do.
bool suitsItsBlocks(const Product& product, const Machine& machine) {
  const bool paired = multipliesPairs(product, machine);
  return Panels::lieInBlocks(product, machine.isa.lanes, paired) &&
         (paired || ir::product(product.taps()) != 1 || !product.inputLiesAlongColumns(machine.isa.lanes));
}

bool isDepthwise(const Kernel& kernel, const Node& node, const Product& product) {
  return node.type.rank() <= 4 && product.rows() == 1 && product.channels() == 1 && product.hasFeaturesInnermost() &&
         ir::product(windowOf(kernel, node).extents).constant() <= kMostDepthwiseTaps;
}

}  // namespace

Loops loopsFor(const Kernel& kernel, NodeId anchor, const Machine& machine) {
  const Node& node = kernel[anchor];
  if (node.family() == ir::Family::Reduction) return Loops::Rows;
  if (node.family() == ir::Family::Serial) return node.op == Op::Argsort ? Loops::Sort : Loops::Scan;
  if (node.family() == ir::Family::Scatter) return Loops::Scatter;
  if (node.op == Op::Attention || node.op == Op::AttentionGradient) return Loops::Attention;
  if (node.op != Op::Matmul && node.op != Op::Conv && node.op != Op::ConvGradient) return Loops::Map;
  const Product product(kernel, anchor);
  if (node.op == Op::Conv && isDepthwise(kernel, node, product)) return Loops::Depthwise;
  // Packing pays only if several filters read each packed input.
  const bool fewFilters = provablyLess(product.rows(), 3);
  if (node.op == Op::ConvGradient) return fewFilters ? Loops::WindowSums : Loops::Contraction;
  const bool overFeatures =
      product.hasFeaturesInnermost() || readsChannelsLast(product) || (!fewFilters && suitsItsBlocks(product, machine));
  if (overFeatures && product.depth() != 0 &&
      (node.op == Op::Matmul ||
       (product.hasOrderedColumns() && !(fewFilters && provablyLess(product.channels(), 3))))) {
    return Loops::FeatureLanes;
  }
  return fewFilters && node.op == Op::Conv ? Loops::Map : Loops::Contraction;
}

bool allowsWinograd(const Kernel& kernel, NodeId anchor, const Machine& machine) {
  const Node& node = kernel[anchor];
  if (!machine.mayTransform || node.op != Op::Conv || node.type.rank() != 4 || node.type.dtype != DType::F32)
    return false;
  if (multipliesPairs(Product(kernel, anchor), machine)) return false;
  const ir::Window window = windowOf(kernel, node);
  const Size& channels = kernel[node.operands[1]].type.shape[1];
  return (window.extents == Shape{3, 3} || window.extents == Shape{5, 5}) && window.strides == Shape{1, 1} &&
         window.dilations == Shape{1, 1} && node.attributes.back() == 1 && channels.isConstant() &&
         channels.constant() >= kChannelsWorthTransforming;
}

Schedule heuristic(const Kernel& kernel, NodeId anchor, const Machine& machine) {
  const Loops loops = loopsFor(kernel, anchor, machine);
  if (loops == Loops::Depthwise) {
    const auto [height, width] = depthwiseTiles(kernel[anchor], windowOf(kernel, kernel[anchor]), machine.isa).front();
    return {height, width, 1, 1, 1};
  }
  if (loops != Loops::FeatureLanes) return forPixelLanes(kernel, anchor, machine);
  const Product product(kernel, anchor);
  return forFeatureLanes(product, machine,
                         allowsWinograd(kernel, anchor, machine) && gainsByWinograd(product, machine));
}

Tiles tilesFor(const Kernel& kernel, NodeId anchor, const Machine& machine, bool winograd) {
  const Loops loops = loopsFor(kernel, anchor, machine);
  if (loops == Loops::Depthwise) return depthwiseTiles(kernel[anchor], windowOf(kernel, kernel[anchor]), machine.isa);
  if (loops != Loops::FeatureLanes) return pixelTiles(machine.isa);
  return rankedTiles(extentsOf(Product(kernel, anchor), machine, winograd), machine, winograd);
}

Schedule heuristicWith(const Kernel& kernel, NodeId anchor, const Machine& machine, bool winograd) {
  return forFeatureLanes(Product(kernel, anchor), machine, winograd);
}

}  // namespace sol::cpu
