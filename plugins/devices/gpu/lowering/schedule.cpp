#include "plugins/devices/gpu/lowering/schedule.h"

namespace sol::gpu {
namespace {

// The node's strides, or nothing unless it is a view or a cast of an input.
std::optional<std::vector<int64_t>> stridesOf(const Kernel& kernel, NodeId node) {
  const Shape origin(kernel[node].type.shape.size());
  const auto start = ir::loop::addressOf(kernel, node, origin, true);
  if (!start) return std::nullopt;
  std::vector<int64_t> strides;
  for (size_t axis = 0; axis < origin.size(); ++axis) {
    Shape next = origin;
    next[axis] = 1;
    strides.push_back(
        std::abs(typical(ir::loop::addressOf(kernel, node, next, true).value_or(*start).offset - start->offset)));
  }
  return strides;
}

// A rough count of the instructions for one element.
int costOf(const Kernel& kernel) {
  int cost = 0;
  for (NodeId id = 0; id < kernel.size(); ++id) {
    const Node& node = kernel[id];
    const bool expanded = (node.op >= Op::Exp && node.op <= Op::Atan) || node.op == Op::Rem || node.op == Op::PoolPlace;
    const bool arithmetic = node.family() == ir::Family::Elementwise || node.family() == ir::Family::Assembly;
    cost += node.type.dtype == DType::F64 && node.type.rank() > 0 ? 50 : expanded ? 20 : arithmetic ? 1 : 0;
  }
  return cost;
}

}  // namespace

Axes memoryOrder(const Kernel& kernel, NodeId node) {
  const ir::Type& type = kernel[node].type;
  Axes order = ir::axesBetween(0, type.rank());
  // The first input that is not broadcast decides.
  std::set<NodeId> seen{node};
  for (std::vector<NodeId> waiting{node}; !waiting.empty(); waiting.erase(waiting.begin())) {
    const Node& next = kernel[waiting.front()];
    const auto strides = stridesOf(kernel, waiting.front());
    if (strides &&
        std::ranges::none_of(order, [&](int axis) { return (*strides)[axis] == 0 && type.shape[axis] != 1; })) {
      std::ranges::stable_sort(order, std::greater<>(), [&](int axis) { return (*strides)[axis]; });
      break;
    }
    if (next.family() != ir::Family::Elementwise && next.op != Op::Pad && next.op != Op::Concat) continue;
    for (const NodeId operand : next.operands) {
      if (kernel[operand].type.rank() == type.rank() && seen.insert(operand).second) waiting.push_back(operand);
    }
  }
  return order;
}

bool isLight(const Kernel& kernel) { return costOf(kernel) <= 32; }

int vectorWidth(const Kernel& kernel, const Machine& machine) {
  constexpr int kMostCost = 400;
  if (!machine.features.wideVectors) return isLight(kernel) ? 4 : 1;
  if (costOf(kernel) > kMostCost) return 1;
  const auto isNarrow = [&](const ir::Port& port) { return isHalf(kernel[port.node].type.dtype); };
  return std::ranges::any_of(kernel.inputs(), isNarrow) || std::ranges::any_of(kernel.outputs(), isNarrow) ? 8 : 4;
}

int64_t typical(const Size& size) {
  return size.substitute([](const Size::Atom&) { return Size(32); }).constant();
}

int powerOfTwoFor(int64_t count, int most) {
  const auto bound = static_cast<int64_t>(std::bit_floor(static_cast<unsigned>(most)));
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(count, 1, bound))));
}

}  // namespace sol::gpu
