// Kernels in which each element of the output is computed by itself: elementwise chains and pools. A thread makes one
// element, or a vector of neighbours, or one texel, in the output's memory order. Threads share nothing.
#include "plugins/devices/gpu/kernels/map.h"
#include "ir/core/texture.h"

namespace sol::gpu {

void lowerMap(Lowering& out, const std::function<Value(Builder&, const Shape&)>& anchor) {
  const ir::Port& port = out.kernel.outputs().front();
  Shape extents = pick(out.kernel[port.node].type.shape, port.order);
  const Size total = product(extents);
  int width = out.limits.processor == 0 ? vectorWidth(out.kernel, out.machine) : 1;
  while (total % width != 0) width /= 2;
  if (port.texture > 0) width = ir::kTexel;
  if (port.texture > 0) extents.back() = ceilDiv(extents.back(), ir::kTexel);
  out.addThreads(port.texture > 0 ? product(extents) : total / width, [&](Builder& b, const Size& item) {
    std::vector<Cell> cells(width);
    if (port.texture > 0) {
      Shape at = place(b, item, extents);
      const Run channels = runOf(b, at.back(), width, out.kernel[port.node].type.shape[1]);
      for (int i = 0; i < width; ++i) {
        at.back() = channels.positions[i];
        cells[i].at = pick(at, inverse(port.order));
      }
    }
    for (int i = 0; i < width; ++i) {
      // The coordinates stay symbolic, so that they simplify to the flat position wherever the layouts agree.
      if (port.texture == 0) cells[i].at = pick(unflatten(item * width + i, extents), inverse(port.order));
      if (anchor) cells[i].anchor = anchor(b, cells[i].at);
    }
    writeCells(b, out.kernel, cells);
  });
}

extern constexpr KernelKind kMap{[](const Site&) { return true; }, [](Lowering& out) { lowerMap(out); }};

}  // namespace sol::gpu
