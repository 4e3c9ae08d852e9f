#include "plugins/devices/cpu/lowering/sweep.h"

namespace sol::cpu {
namespace {

// Tasks divide rows at multiples of this many elements, so that two seldom write one cache line.
constexpr int64_t kGranule = 16;

}  // namespace

std::set<NodeId> sourcesOf(const Kernel& kernel, std::set<NodeId> nodes) {
  std::set<NodeId> sources;
  while (!nodes.empty()) {
    const NodeId id = nodes.extract(std::prev(nodes.end())).value();
    const Shape& shape = kernel[id].type.shape;
    if (const auto address = ir::loop::addressOf(kernel, id, Shape(shape.size()))) {
      if (address->array.elements == product(shape)) sources.insert(id);
    } else if (kernel[id].family() == ir::Family::Elementwise) {
      nodes.insert(kernel[id].operands.begin(), kernel[id].operands.end());
    }
  }
  return sources;
}

void prefetchElement(Builder& b, const Kernel& kernel, NodeId source, const Shape& coordinates) {
  if (const auto address = ir::loop::addressOf(kernel, source, coordinates))
    prefetch(b, address->array, address->offset);
}

std::vector<ir::loop::Address> epilogueAddresses(const Kernel& kernel, const Shape& coordinates) {
  std::vector<ir::loop::Address> found;
  std::set<NodeId> outputs;
  for (const int number : ir::loop::outputsOf(kernel)) {
    found.push_back(ir::loop::outputAddress(kernel, coordinates, number));
    outputs.insert(kernel.outputs()[number].node);
  }
  for (const NodeId source : sourcesOf(kernel, outputs)) {
    if (const auto address = ir::loop::addressOf(kernel, source, coordinates)) found.push_back(*address);
  }
  return found;
}

void prefetchEpilogue(Builder& b, const Kernel& kernel, const Shape& coordinates) {
  for (const auto& [array, offset] : epilogueAddresses(kernel, coordinates)) prefetch(b, array, offset);
}

int operationsIn(const Kernel& kernel) {
  constexpr int kOfASeries = 16;
  constexpr std::array kSeries{Op::Exp, Op::Log, Op::Tanh, Op::Erf, Op::Erfc, Op::Sin, Op::Cos, Op::Atan};
  int count = 0;
  for (NodeId id = 0; id < kernel.size(); ++id)
    count += std::ranges::count(kSeries, kernel[id].op) > 0 ? kOfASeries : 1;
  return count;
}

void place(Shape& coordinates, const Shape& shape, const Axes& axes, const Size& position) {
  const Shape part = unflatten(position, pick(shape, axes));
  for (size_t i = 0; i < axes.size(); ++i) coordinates[axes[i]] = part[i];
}

Size Sweep::emit(Builder& b, const Machine& machine, const Size& weight, const Body& body) const {
  const Size rows = product(pick(shape, outer));
  const Size columns = product(pick(shape, inner));
  Size tasks = threadsFor(machine, rows * ceilDiv(columns, lanes) * weight);
  // With few rows, each is cut into a piece for every task.
  const bool cutRows = !provablyNonNegative(rows - 8 * machine.threads) && columns.nominal() > rows.nominal();
  const Size task = taskIndex(b, tasks);
  const auto rowAt = [&](int step) { return cutRows ? rows * step : boundary(b, task + step, tasks, rows); };
  const auto columnAt = [&](int step) {
    if (!cutRows) return columns * step;
    return b.name(min(boundary(b, task + step, tasks, ceilDiv(columns, kGranule)) * kGranule, columns));
  };
  const Size begin = columnAt(0);
  const Size end = columnAt(1);
  const Size firstRow = rowAt(0);
  b.loop(firstRow, rowAt(1), 1, [&](const Size& row) {
    Shape coordinates(shape.size());
    place(coordinates, shape, outer, b.name(row, rows));
    forEachVector(b, begin, end, columns, lanes, [&](const Size& column, const Size&, const Lanes& active) {
      place(coordinates, shape, inner, column);
      body(coordinates, active);
    });
  });
  return tasks;
}

void Sweep::sample(Builder& b, const Body& body) const {
  const Size somewhere = taskIndex(b, INT32_MAX);
  Shape coordinates(shape.size());
  place(coordinates, shape, outer, b.name(somewhere, product(pick(shape, outer))));
  place(coordinates, shape, inner, b.consecutive(somewhere, product(pick(shape, inner)), lanes));
  body(coordinates, {lanes});
}

double Sweep::waste() const {
  const Size columns = std::max<int64_t>(product(pick(shape, inner)).nominal(), 1);
  return static_cast<double>((ceilDiv(columns, lanes) * lanes).constant()) / static_cast<double>(columns.constant());
}

}  // namespace sol::cpu
