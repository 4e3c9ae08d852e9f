#include "plugins/devices/cpu/schedule.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>

#include "plugins/devices/cpu/product.h"
#include "sdk/error.h"

namespace sol::cpu {
namespace {

constexpr int kNever = 1 << 20;

struct Knob {
  std::string_view name;
  int Schedule::* field;
  int limit;
};

constexpr auto kKnobs = std::to_array<Knob>({{"rows", &Schedule::rows, 16},
                                             {"vectors", &Schedule::vectors, 8},
                                             {"depth", &Schedule::depth, 1 << 16},
                                             {"block", &Schedule::blockKiB, 1 << 14},
                                             {"share", &Schedule::share, kNever}});

enum class Loops : uint8_t { Map, Rows, Scan, Sort, Scatter, WindowSums, Contraction, Attention };

Loops loopsFor(const Kernel& kernel, NodeId anchor) {
  const Node& node = kernel[anchor];
  if (node.family() == ir::Family::Reduction) return Loops::Rows;
  if (node.family() == ir::Family::Serial) return node.op == Op::Argsort ? Loops::Sort : Loops::Scan;
  if (node.family() == ir::Family::Scatter) return Loops::Scatter;
  if (node.op == Op::Attention || node.op == Op::AttentionGradient) return Loops::Attention;
  if (node.op == Op::Matmul) return Loops::Contraction;
  // Packing pays only if several filters read each packed input.
  if (node.op != Op::Conv && node.op != Op::ConvGradient) return Loops::Map;
  if (!provablyLess(Product(kernel, anchor).rows(), 3)) return Loops::Contraction;
  return node.op == Op::Conv ? Loops::Map : Loops::WindowSums;
}

// Register tiles as rows and vectors, the usual best first. Each leaves registers for one line of the panel and a
// scalar.
std::vector<std::pair<int, int>> tilesFor(const Isa& isa) {
  if (isa.registers == 32) return {{6, 4}, {8, 3}, {12, 2}, {4, 5}, {8, 2}};
  return {{6, 2}, {4, 3}, {5, 2}};
}

// The way round that it is computed unless it is small.
Product usualProduct(const Kernel& kernel, NodeId anchor) {
  return {kernel, anchor, Product(kernel, anchor).gainsBySwapping()};
}

Schedule heuristic(const Kernel& kernel, NodeId anchor, const Machine& machine) {
  const auto [rows, vectors] = tilesFor(machine.isa).front();
  // A block holds 128 columns, and fills less than half of the L2 cache that such processors have.
  const int depth = machine.isa.lanes == 16 ? 768 : 384;
  Schedule schedule{rows, vectors, depth, depth / 2, 1};
  if (loopsFor(kernel, anchor) == Loops::Attention) return schedule;
  // Dividing the rows makes each thread pack all columns, and dividing the columns makes each read all weights. So
  // divide whichever is longer.
  const int64_t share = usualProduct(kernel, anchor).rows().nominal() / (vectors * machine.isa.lanes * machine.threads);
  schedule.share = static_cast<int>(std::clamp<int64_t>(share, 2, kNever));
  return schedule;
}

Schedule parse(std::string_view text) {
  Schedule schedule;
  for (const Knob& knob : kKnobs) {
    const size_t found = text.find(std::string(knob.name) + "=");
    int& value = schedule.*knob.field;
    if (found != std::string_view::npos)
      std::from_chars(text.begin() + found + knob.name.size() + 1, text.end(), value);
    if (value < 1 || value > knob.limit) {
      fail(SOL_INVALID, "the schedule \"{}\" needs {}= from 1 to {}", text, knob.name, knob.limit);
    }
  }
  return schedule;
}

// Variable sizes count by their next power of two.
std::string sizeClass(const Shape& shape, std::span<const int64_t> sizes) {
  std::vector<uint64_t> classes;
  for (const Size& size : shape) {
    const auto value = static_cast<uint64_t>(size.evaluate(sizes));
    classes.push_back(size.isConstant() ? value : std::bit_ceil(value));
  }
  return fmt::format("[{}]", fmt::join(classes, ","));
}

std::vector<Schedule> variations(const Schedule& usual, const Product& product, const Machine& machine,
                                 std::span<const int64_t> sizes) {
  const int64_t depth = product.depth().evaluate(sizes);
  std::vector<Schedule> found;
  const auto vary = [&](int Schedule::* field, int value) {
    found.push_back(usual);
    found.back().*field = value;
  };
  const int64_t panels = ceilDiv(product.columns(), usual.vectors * machine.isa.lanes).evaluate(sizes);
  if (machine.threads > 1 && panels > 1) vary(&Schedule::share, panels >= 2 * usual.share ? kNever : 1);
  if (depth > usual.depth) vary(&Schedule::depth, usual.depth * 2);
  if (panels > 1) vary(&Schedule::blockKiB, usual.blockKiB / 2);
  if (panels > 1) vary(&Schedule::blockKiB, usual.blockKiB * 2);
  return found;
}

}  // namespace

std::string toText(const Schedule& schedule) {
  std::vector<std::string> words;
  words.reserve(kKnobs.size());
  for (const Knob& knob : kKnobs) words.push_back(fmt::format("{}={}", knob.name, schedule.*knob.field));
  return fmt::format("{}", fmt::join(words, " "));
}

DType workingType(const Kernel& kernel) {
  const std::optional<NodeId> anchor = ir::loop::anchorOf(kernel);
  return anchor ? kernel[*anchor].type.dtype : DType::F32;
}

Grid lowerKernel(Builder& b, const Kernel& kernel, const Machine& target, std::string_view schedule) {
  Isa isa = target.isa;
  if (b.working() == DType::F64) isa.lanes /= 2;
  const Machine machine{isa, target.threads};
  const std::optional<NodeId> anchor = ir::loop::anchorOf(kernel);
  if (!anchor) return lowerMap(b, kernel, machine);
  const auto chosen = [&] { return schedule.empty() ? heuristic(kernel, *anchor, machine) : parse(schedule); };
  switch (loopsFor(kernel, *anchor)) {
    case Loops::Rows: return lowerRows(b, kernel, *anchor, machine);
    case Loops::Scan: return lowerScan(b, kernel, *anchor, machine);
    case Loops::Sort: return lowerSort(b, kernel, *anchor, machine);
    case Loops::Scatter: return lowerScatter(b, kernel, *anchor, machine);
    case Loops::Contraction: return lowerContraction(b, kernel, *anchor, machine, chosen());
    case Loops::WindowSums: return lowerWindowSums(b, kernel, *anchor, machine);
    case Loops::Attention:
      return (kernel[*anchor].op == Op::Attention ? lowerAttention : lowerAttentionGradient)(b, kernel, *anchor,
                                                                                             machine, chosen());
    default: return lowerMap(b, kernel, machine);
  }
}

SearchSpace searchSpace(const Kernel& kernel, const Machine& machine, std::span<const int64_t> sizes) {
  const std::optional<NodeId> anchor = ir::loop::anchorOf(kernel);
  if (!anchor) return {};
  const Loops loops = loopsFor(kernel, *anchor);
  if (loops != Loops::Contraction && loops != Loops::Attention) return {};

  // The epilogue is left out, so that layers which differ only there share a record.
  const Node& node = kernel[*anchor];
  const Shape& second = kernel[node.operands[1]].type.shape;
  SearchSpace space;
  space.problem =
      fmt::format("{} {} {} {}", infoOf(node.op).name, sizeClass(kernel[node.operands[0]].type.shape, sizes),
                  sizeClass(second, sizes), sizeClass(node.attributes, sizes));
  if (loops == Loops::Contraction && Product(kernel, *anchor).gainsBySwapping()) space.problem += " swapped";
  // Narrower operands shift the balance between memory and arithmetic.
  for (const ir::Port& port : kernel.inputs()) {
    const ir::Type& type = kernel[port.node].type;
    if (isFloat(type.dtype) && type.dtype != DType::F32 && type.rank() > 1)
      space.problem += fmt::format(" {}", nameOf(type.dtype));
  }
  const Size depth = loops == Loops::Attention ? second[second.size() - 2] * 2 : Product(kernel, *anchor).depth();
  space.cost = static_cast<double>((product(node.type.shape) * depth).evaluate(sizes));

  const Schedule usual = heuristic(kernel, *anchor, machine);
  if (loops == Loops::Contraction) space.candidates = variations(usual, usualProduct(kernel, *anchor), machine, sizes);
  const auto tiles = tilesFor(machine.isa);
  for (size_t i = 1; i < tiles.size(); ++i) {
    Schedule other = usual;
    std::tie(other.rows, other.vectors) = tiles[i];
    space.candidates.insert(i == 1 ? space.candidates.begin() : space.candidates.end(), other);
  }
  return space;
}

}  // namespace sol::cpu
