// Depthwise convolution, with one input channel in each group. There is no K to tile, so nothing goes through shared
// memory. A thread makes `rows` pixels of `width` channels in registers, and these share their loads.
#include "ir/core/texture.h"
#include "ir/schedule/contraction.h"
#include "plugins/devices/gpu/lowering/lowering.h"

namespace sol::gpu {
namespace {

void lowerDepthwise(Lowering& out) {
  const Kernel& kernel = out.kernel;
  const Node& node = out.node();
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
          position[1] = cell.at[1] / (shape[1] / ir::ConvView{node}.groups());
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

bool matches(const Site& site) {
  if (site.node().op != Op::Conv) return false;
  const ir::ContractionShape shape(site.kernel, site.anchor);
  return shape.channels() == 1 && shape.batches() != 1;
}

constexpr std::array kRequired{&Schedule::rows, &Schedule::width};

Schedule heuristic(const Site& site) {
  const bool single = site.node().type.dtype == DType::F32;
  return {.rows = single ? 2 : 1, .width = single ? ir::kTexel : 1};
}

std::vector<Schedule> candidates(const Site& site, const Schedule& s, const ir::Search& /*search*/) {
  Neighbours near{s};
  near.vary({&Schedule::rows});
  if (site.kernel.outputs().front().order.back() == 1) near.vary({&Schedule::width});
  return near.found;
}

std::string traitsOf(const Site& site, const ir::Search& /*search*/) {
  return fmt::format(" depthwise along {}", site.kernel.outputs().front().order.back());
}

}  // namespace

extern constexpr KernelKind kDepthwise{matches, lowerDepthwise, kRequired, heuristic, candidates, traitsOf};

}  // namespace sol::gpu
