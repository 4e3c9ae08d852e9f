// Convolutions with one channel in each group. A thread makes a few pixels of a few channels, which share their loads.
#include <algorithm>

#include "plugins/devices/common/lowering.h"

namespace sol::gpu {

void lowerDepthwise(Lowering& out) {
  const Kernel& kernel = out.kernel;
  const Node& node = kernel[out.anchor];
  const Shape& shape = node.type.shape;
  const Axes& order = kernel.outputs().front().order;
  const int width = order.back() == 1 ? out.schedule.width : 1;
  if (width > out.limits.vector) fail(SOL_INVALID, "the device lacks vectors of {}", width);
  // Neighbouring threads keep to the innermost axis, so a thread's pixels lie along another.
  const int tiled = order.back() == node.type.rank() - 1 ? node.type.rank() - 2 : node.type.rank() - 1;
  const int pixels = tiled < 2 ? 1 : out.schedule.rows;
  Shape units = shape;
  units[1] = ceilDiv(units[1], width);
  units[tiled] = ceilDiv(units[tiled], pixels);

  out.addThreads(product(units), [&](Builder& b, const Size& item) {
    const Shape unit = pick(place(b, item, pick(units, order)), inverse(order));
    const Run channels = runOf(b, unit[1], width, shape[1]);
    std::vector<std::vector<Cell>> tile(pixels);
    Values sums;
    for (int p = 0; p < pixels; ++p) {
      for (int i = 0; i < width; ++i) {
        Shape at = unit;
        at[tiled] = unit[tiled] * pixels + p;
        at[1] = channels.positions[i];
        const Condition inside = pixels == 1 ? Condition() : below(b, at[tiled], shape[tiled]);
        tile[p].push_back({at, std::nullopt, both(channels.inside[i], inside)});
        sums.push_back(b.variable(b.real(0)));
      }
    }
    forEachTap(b, windowOf(kernel, node).extents, [&](const Shape& tap) {
      for (auto sum = sums.begin(); const std::vector<Cell>& cells : tile) {
        for (const Cell& cell : cells) {
          Shape position = cell.at;
          position[1] = cell.at[1] / (shape[1] / node.attributes.back());
          const auto [source, live] =
              windowSource(b, kernel, node, position, tap, {.mayStray = shape[tiled] % pixels != 0});
          Shape filter{cell.at[1], 0};
          filter.insert(filter.end(), tap.begin(), tap.end());
          const Value x = live.fill(elementOf(b, kernel, node.operands[0], source, live), b.real(0));
          b.assign(*sum, fma(x, elementOf(b, kernel, node.operands[1], filter, {}), b.read(*sum)));
          ++sum;
        }
      }
    });
    for (auto sum = sums.begin(); std::vector<Cell>& cells : tile) {
      for (Cell& cell : cells) cell.anchor = b.read(*sum++);
      writeCells(b, kernel, cells);
    }
  });
}

}  // namespace sol::gpu
