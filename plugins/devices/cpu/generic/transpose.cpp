// Elementwise kernels whose inputs are contiguous along another dimension than their output, such as the copy of a
// transposed matrix. It computes a square of lanes × lanes elements with its vectors along the inputs' rows, transposes
// that in registers, and stores it along the output's. So it reads and writes whole cache lines, and gathers nothing.
#include "plugins/devices/cpu/gemm/microkernel.h"
#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {
namespace {

// The two dimensions of a square.
struct Plane {
  int reading;
  int writing;
};

bool gathersAlong(const Kernel& kernel, int axis, int lanes) {
  const Shape& shape = kernel[kernel.outputs().front().node].type.shape;
  Axes others = ir::axesBetween(0, static_cast<int>(shape.size()));
  std::erase(others, axis);
  const auto read = [&](Builder& b) {
    Sweep{shape, others, {axis}, lanes}.sample(
        b, [&](const Shape& at, const Lanes& active) { ir::loop::outputElements(b, kernel, {0}, at, active, {}); });
  };
  return ir::loop::probe(read).irregular > 0;
}

std::optional<Plane> planeOf(const Site& site) {
  const Kernel& kernel = site.kernel;
  const ir::Port& output = kernel.outputs().front();
  const ir::Type& type = kernel[output.node].type;
  const int lanes = site.machine.isa.lanes;
  if (ir::loop::anchorOf(kernel) || kernel.outputs().size() > 1 || type.dtype != DType::F32) return std::nullopt;
  Axes axes = output.order;
  std::erase_if(axes, [&](int axis) { return type.shape[axis] == 1; });
  const auto fillsLanes = [&](int axis) { return !provablyLess(type.shape[axis], lanes * 3 / 4); };
  if (axes.empty() || !fillsLanes(axes.back()) || !gathersAlong(kernel, axes.back(), lanes)) return std::nullopt;
  const auto reading = std::find_if(axes.rbegin() + 1, axes.rend(),
                                    [&](int axis) { return fillsLanes(axis) && !gathersAlong(kernel, axis, lanes); });
  return reading == axes.rend() ? std::nullopt : std::optional(Plane{*reading, axes.back()});
}

void emitSquare(Builder& b, const Kernel& kernel, const Plane& plane, const Shape& corner, int lanes) {
  const Shape& shape = kernel[kernel.outputs().front().node].type.shape;
  const auto vectorAt = [&](int axis) {
    const Size index = b.consecutive(corner[axis], shape[axis], lanes);
    return std::pair(index, shape[axis] % lanes == 0 ? Lanes{lanes} : Lanes{lanes, b.less(index, shape[axis])});
  };
  Shape at = corner;
  Lanes active;
  std::tie(at[plane.reading], active) = vectorAt(plane.reading);
  std::vector<Value> square;
  for (const Size& row : tileRows(b, corner[plane.writing], lanes, shape[plane.writing])) {
    at[plane.writing] = row;
    square.push_back(splat(ir::loop::outputElements(b, kernel, {0}, at, active, {}).front(), lanes));
  }
  square = transposed(square);
  std::tie(at[plane.writing], active) = vectorAt(plane.writing);
  for (int i = 0; i < lanes; ++i) {
    at[plane.reading] = corner[plane.reading] + i;
    const bool isWhole = shape[plane.reading] % lanes == 0;
    b.ifLess(isWhole ? 0 : at[plane.reading], isWhole ? 1 : shape[plane.reading], [&] {
      const ir::loop::Address address = ir::loop::outputAddress(kernel, at);
      store(b, address.array, address.offset, active, square[i]);
    });
  }
}

Grid lowerTranspose(Builder& b, const Site& site, const Schedule& /*schedule*/) {
  const ir::Port& output = site.kernel.outputs().front();
  const int lanes = site.machine.isa.lanes;
  const Plane plane = planeOf(site).value_or(Plane());
  Sweep squares{site.kernel[output.node].type.shape, output.order, {}, 1};
  for (const int axis : {plane.reading, plane.writing}) squares.shape[axis] = ceilDiv(squares.shape[axis], lanes);
  const auto emit = [&](Shape corner, const Lanes&) {
    for (const int axis : {plane.reading, plane.writing}) corner[axis] = corner[axis] * lanes;
    emitSquare(b, site.kernel, plane, corner, lanes);
  };
  return {squares.emit(b, site.machine, (operationsIn(site.kernel) + 8) * lanes, emit), 0};
}

// Its code is repeated for each row of a square.
bool matches(const Site& site) {
  constexpr int kMostOperations = 32;
  return operationsIn(site.kernel) <= kMostOperations && planeOf(site).has_value();
}

}  // namespace

extern constexpr KernelKind kTranspose{matches, lowerTranspose};

}  // namespace sol::cpu
