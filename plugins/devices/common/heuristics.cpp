// The schedule that a kernel has until a tuning record says otherwise.
#include "ir/image.h"
#include "plugins/devices/common/product.h"

namespace sol::gpu {
namespace {

// Tiles of 128 x 128 pay when there are enough of them to occupy a large card.
constexpr int64_t kManyLargeTiles = 128;
// The workgroups that keep one busy.
constexpr int kEnoughGroups = 256;

int teamFor(const Product& product, const Limits& limits) {
  if (limits.processor != 0) return product.columns.liesAlongDepth ? std::max(limits.subgroup, 1) : 1;
  const int64_t results = typical(product.batches * max(product.rows.extent, product.columns.extent));
  const int most = results < 1024 ? 256 : product.columns.liesAlongDepth ? 32 : 8;
  return powerOfTwoFor(typical(product.depth()) / 16, std::min(most, limits.threads));
}

// Narrows the workgroup where the matrices would leave its threads idle.
void fit(Schedule& s, const Product& product, int rowsOfThread, int columnsOfThread) {
  const int threads = s.down * s.across;
  const auto needed = [](const Size& extent, int each) { return (typical(extent) + each - 1) / each; };
  s.across = powerOfTwoFor(needed(product.columns.extent, columnsOfThread), s.across);
  s.down = powerOfTwoFor(needed(product.rows.extent, rowsOfThread), std::min(threads / s.across, 2 * s.down));
}

Schedule forRows(const Kernel& kernel, const Node& node, const Limits& limits) {
  const RowLayout layout(kernel, node);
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

Schedule forProduct(const Kernel& kernel, const Machine& machine) {
  const Product product = productOf(kernel, machine);
  const bool matrix = product.fragments.has_value();
  Schedule s = tilesFor(product, machine.limits, matrix);
  if (!matrix && allowsWinograd(kernel, machine)) {
    // The filters are transformed in every call, which takes many pixels to repay.
    const Node& node = kernel[ir::loop::anchorOf(kernel).value_or(0)];
    const Shape& weights = kernel[node.operands[1]].type.shape;
    s.winograd =
        typical(min(weights[0], weights[1])) >= 32 && typical(node.type.shape[2] * node.type.shape[3]) >= 196 ? 1 : 0;
  }
  return s;
}

}  // namespace

Schedule tilesFor(const Product& product, const Limits& limits, bool matrix) {
  Schedule s{.down = 16, .across = 16, .rows = 4, .vectors = 1, .width = 4, .depth = 16, .buffers = 2, .unroll = 4};
  if (matrix) {
    // Of a subgroup. The panels are 64 bytes deep.
    const int columns = limits.processor != 0 ? 16 : 32;
    const int rows = limits.processor == 0 && typical(Tile::count(product, 128, 64)) >= kManyLargeTiles ? 64 : columns;
    s = {.down = 2,
         .across = 2,
         .rows = rows / limits.matrixRows,
         .vectors = columns / limits.matrixColumns,
         .width = 4,
         .depth = limits.processor != 0 || product.fragments == DType::F32 ? 16 : 32,
         .buffers = 2,
         .unroll = 1,
         .matrix = 1};
  } else if (product.dtype != DType::F32) {
    const int each = limits.float64 != 0 ? 2 : 1;
    s = {.down = 8, .across = 8, .rows = each, .vectors = each, .width = 1, .depth = 8, .buffers = 1, .unroll = 1};
  } else if (limits.processor != 0 && limits.subgroup == 0) {
    // Its threads run one after another, so each takes as large a tile as the registers hold.
    const int width = powerOfTwoFor(typical(product.columns.extent), limits.vector);
    s = {.down = 8,
         .across = 1,
         .rows = 8,
         .vectors = typical(product.columns.extent) > width ? 2 : 1,
         .width = std::max(width, ir::kTexel),
         .depth = 64,
         .unroll = 4};
    s.pack = product.hasColumnVectors(s.width) ? 0 : 1;
  } else if (limits.processor != 0) {
    s = {.down = 8, .across = 8, .rows = 8, .vectors = 4, .width = 4, .depth = 16, .buffers = 1, .unroll = 1};
  } else if (product.writesImage) {
    s = {.down = 16, .across = 8, .rows = 4, .vectors = 1, .width = 4, .depth = 16, .unroll = 4};
  } else if (typical(Tile::count(product, 128, 128)) >= kManyLargeTiles &&
             typical(min(product.rows.extent, product.columns.extent)) >= 128) {
    s = {.down = 16, .across = 16, .rows = 8, .vectors = 2, .width = 4, .depth = 8, .buffers = 2, .unroll = 4};
  }
  while (s.down * s.across * (matrix ? limits.subgroup : 1) > limits.threads && s.down > 1) s.down /= 2;
  if (!matrix) fit(s, product, s.rows, s.vectors * s.width);
  const auto panelBytes = [&] {
    return (s.down * s.rows + s.across * s.vectors * s.width + 8) * s.depth * s.buffers * bytesOf(product.dtype);
  };
  while (!matrix && s.depth > 1 && (panelBytes() > limits.sharedBytes - 128 || s.depth >= 2 * typical(product.depth())))
    s.depth /= 2;
  if (s.buffers == 2 && s.down * s.across < 64 && !matrix) s.buffers = 1;
  s.split = limits.processor != 0 ? 0 : kEnoughGroups;
  s.team = teamFor(typical(product.columns.extent) < kFewRows ? product.transposed() : product, limits);
  return s;
}

Schedule heuristic(const Kernel& kernel, const Machine& machine) {
  const Limits& limits = machine.limits;
  const Node& node = kernel[ir::loop::anchorOf(kernel).value_or(0)];
  const bool single = node.type.dtype == DType::F32;
  switch (loopsFor(kernel)) {
    case Loops::Rows: return forRows(kernel, node, limits);
    case Loops::Depthwise: return {.rows = single ? 2 : 1, .width = single ? ir::kTexel : 1};
    case Loops::Attention:
      if (!single) return {.down = 8, .across = 8, .rows = 1, .vectors = 1, .team = 16};
      if (limits.processor != 0) return {.down = 4, .across = 4, .rows = 2, .vectors = 4, .team = 8};
      return {.down = 8, .across = 16, .rows = 4, .vectors = 2, .team = 64};
    case Loops::Product: return forProduct(kernel, machine);
    default: return {};
  }
}

}  // namespace sol::gpu
