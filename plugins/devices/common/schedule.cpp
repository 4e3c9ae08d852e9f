#include "plugins/devices/common/schedule.h"

#include <array>
#include <bit>

#include "plugins/devices/common/knobs.h"

namespace sol::gpu {
namespace {

constexpr int kMostSums = 512;

constexpr auto kKnobs = std::to_array<Knob<Schedule>>({{"down", &Schedule::down, 256},
                                                       {"across", &Schedule::across, 256},
                                                       {"rows", &Schedule::rows, 16},
                                                       {"vectors", &Schedule::vectors, 8},
                                                       {"width", &Schedule::width, 16},
                                                       {"depth", &Schedule::depth, 256},
                                                       {"buffers", &Schedule::buffers, 2},
                                                       {"unroll", &Schedule::unroll, 16},
                                                       {"team", &Schedule::team, 1024},
                                                       {"split", &Schedule::split, 4096},
                                                       {"pack", &Schedule::pack, 1},
                                                       {"matrix", &Schedule::matrix, 1},
                                                       {"winograd", &Schedule::winograd, 1},
                                                       {"library", &Schedule::library, 1}});

std::vector<int Schedule::*> knobsOf(Loops loops) {
  using S = Schedule;
  if (loops == Loops::Rows) return {&S::across, &S::team};
  if (loops == Loops::Depthwise) return {&S::rows, &S::width};
  if (loops == Loops::Attention) return {&S::down, &S::across, &S::rows, &S::vectors, &S::team};
  return {&S::down, &S::across, &S::rows, &S::vectors, &S::width, &S::depth, &S::unroll, &S::team};
}

// Nothing unless the node shows an input.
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

}  // namespace

Loops loopsFor(const Kernel& kernel) {
  const std::optional<NodeId> anchor = ir::loop::anchorOf(kernel);
  if (!anchor) return Loops::Map;
  const Node& node = kernel[*anchor];
  if (node.op == Op::Argsort) return Loops::Sort;
  if (node.op == Op::Attention) return Loops::Attention;
  if (node.op == Op::Conv && kernel[node.operands[1]].type.shape[1] == 1 && node.attributes.back() != 1)
    return Loops::Depthwise;
  if (node.op == Op::Matmul || node.op == Op::Conv || node.op == Op::ConvGradient) return Loops::Product;
  switch (node.family()) {
    case ir::Family::Reduction: return Loops::Rows;
    case ir::Family::Serial: return Loops::Scan;
    case ir::Family::Scatter: return Loops::Scatter;
    default: return Loops::Map;
  }
}

std::string toText(const Schedule& schedule) { return knobsText<Schedule>(schedule, kKnobs); }

Schedule parseSchedule(std::string_view text, Loops loops) {
  const auto schedule = parseKnobs<Schedule>(text, kKnobs);
  for (const auto field : knobsOf(loops)) {
    const bool halves = field == &Schedule::across || field == &Schedule::width || field == &Schedule::team;
    if (schedule.*field == 0 || (halves && !std::has_single_bit(static_cast<unsigned>(schedule.*field)))) {
      fail(SOL_INVALID, "the schedule \"{:.200}\" needs {}= as {}", text,
           std::ranges::find(kKnobs, field, &Knob<Schedule>::field)->name, halves ? "a power of two" : "1 or more");
    }
  }
  if (schedule.rows * std::max(schedule.vectors, 1) * std::max(schedule.width, 1) > kMostSums)
    fail(SOL_INVALID, "the schedule \"{:.200}\" gives a thread more than {} sums", text, kMostSums);
  return schedule;
}

Axes memoryOrder(const Kernel& kernel, NodeId node) {
  const ir::Type& type = kernel[node].type;
  Axes order = ir::axesBetween(0, type.rank());
  // The first input that is not stretched decides.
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

bool isLight(const Kernel& kernel) {
  int cost = 0;
  for (NodeId id = 0; id < kernel.size(); ++id) {
    const Node& node = kernel[id];
    const bool expanded = (node.op >= Op::Exp && node.op <= Op::Atan) || node.op == Op::Rem || node.op == Op::PoolPlace;
    const bool arithmetic = node.family() == ir::Family::Elementwise || node.family() == ir::Family::Assembly;
    cost += node.type.dtype == DType::F64 && node.type.rank() > 0 ? 50 : expanded ? 20 : arithmetic ? 1 : 0;
  }
  return cost <= 32;
}

int64_t typical(const Size& size) {
  return size.substitute([](const Size::Atom&) { return Size(32); }).constant();
}

int powerOfTwoFor(int64_t count, int most) {
  const auto bound = static_cast<int64_t>(std::bit_floor(static_cast<unsigned>(most)));
  return static_cast<int>(std::bit_ceil(static_cast<uint64_t>(std::clamp<int64_t>(count, 1, bound))));
}

}  // namespace sol::gpu
