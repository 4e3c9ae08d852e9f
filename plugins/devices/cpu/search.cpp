#include "plugins/devices/cpu/search.h"

#include <algorithm>
#include <bit>

#include "plugins/devices/cpu/heuristics.h"
#include "plugins/devices/cpu/pairs.h"
#include "plugins/devices/cpu/panels.h"
#include "plugins/devices/cpu/schedule.h"

namespace sol::cpu {
namespace {

// Variable sizes count by their next power of two.
std::vector<int64_t> sizeClass(const Shape& shape, std::span<const int64_t> sizes) {
  std::vector<int64_t> classes;
  for (const Size& size : shape) {
    const int64_t value = size.evaluate(sizes);
    classes.push_back(size.isConstant() ? value : static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(value))));
  }
  return classes;
}

// What sets a problem apart beyond its sizes. The epilogue is left out, so that layers which differ only there share a
// record.
std::string traitsOf(const Kernel& kernel, NodeId anchor, const Machine& machine, Loops loops) {
  std::string traits = loops == Loops::Depthwise ? " depthwise" : "";
  if (loops == Loops::FeatureLanes) {
    const Product product(kernel, anchor);
    const bool paired = multipliesPairs(product, machine);
    traits += Panels::lieInBlocks(product, machine.isa.lanes, paired) ? " prepacked" : " packing";
    traits += paired ? " paired" : allowsWinograd(kernel, anchor, machine) ? " transformable" : "";
  }
  // Narrower operands shift the balance between memory and arithmetic.
  for (const ir::Port& port : kernel.inputs()) {
    const ir::Type& type = kernel[port.node].type;
    if (isFloat(type.dtype) && type.dtype != DType::F32 && type.rank() > 1)
      traits += fmt::format(" {}", nameOf(type.dtype));
  }
  return traits;
}

class Search {
 public:
  Search(const Kernel& kernel, NodeId anchor, const Machine& machine, std::span<const int64_t> sizes)
      : kernel_(kernel), anchor_(anchor), machine_(machine), loops_(loopsFor(kernel, anchor, machine)) {
    if (loops_ != Loops::Contraction && loops_ != Loops::FeatureLanes) return;
    const Product product(kernel, anchor);
    depth_ = product.depth().evaluate(sizes);
    columns_ = product.columns().evaluate(sizes);
  }

  // A first compile leaves `share` alone. Threads that divide the work as the layer before did find their inputs in
  // their own caches, and a trial of one kernel cannot see that.
  std::vector<Schedule> near(const Schedule& usual, bool thorough) const {
    std::vector<Schedule> found;
    const auto vary = [&](int Schedule::* field) {
      for (const int value : valuesOf(field, usual)) found.emplace_back(usual).*field = value;
    };
    if (mayTransform()) found.push_back(heuristicWith(kernel_, anchor_, machine_, usual.winograd == 0));
    const Tiles tiles = tilesFor(kernel_, anchor_, machine_, usual.winograd != 0);
    for (size_t i = 0; i < std::min<size_t>(tiles.size(), thorough ? 8 : 3); ++i) {
      found.emplace_back(usual).rows = tiles[i].first;
      found.back().vectors = tiles[i].second;
    }
    vary(&Schedule::depth);
    vary(&Schedule::blockKiB);
    if (thorough) vary(&Schedule::share);
    return found;
  }

  std::vector<Schedule> all(const Schedule& usual) const {
    std::vector<Schedule> starts{usual};
    if (mayTransform()) starts.push_back(heuristicWith(kernel_, anchor_, machine_, usual.winograd == 0));
    std::vector<Schedule> found;
    for (Schedule start : starts) {
      for (const auto& tile : tilesFor(kernel_, anchor_, machine_, start.winograd != 0)) {
        std::tie(start.rows, start.vectors) = tile;
        found.push_back(start);
      }
    }
    for (const auto field : {&Schedule::depth, &Schedule::blockKiB, &Schedule::share}) {
      for (const Schedule& known : std::vector(found)) {
        for (const int value : valuesOf(field, known)) found.emplace_back(known).*field = value;
      }
    }
    return found;
  }

 private:
  bool mayTransform() const { return loops_ == Loops::FeatureLanes && allowsWinograd(kernel_, anchor_, machine_); }

  // The other values of a knob that could make a difference at these sizes.
  std::vector<int> valuesOf(int Schedule::* field, const Schedule& usual) const {
    if (depth_ == 0) return {};
    const int value = usual.*field;
    if (field == &Schedule::share) {
      const int64_t units =
          loops_ == Loops::Contraction ? columns_ / (int64_t{usual.vectors} * machine_.isa.lanes) : columns_;
      if (machine_.threads == 1 || units < 2) return {};
      return usual.winograd != 0 ? std::vector{1, kNever} : std::vector{units >= int64_t{2} * value ? kNever : 1};
    }
    // What the knob would have to be to take everything at once.
    const int64_t whole = field == &Schedule::depth ? depth_ * 4 : columns_ * depth_ / 256;
    std::vector<int> values;
    if (value >= 64 && value / 2 < whole) values.push_back(value / 2);
    if (value <= 4096 && value < whole) values.push_back(value * 2);
    return values;
  }

  const Kernel& kernel_;
  NodeId anchor_;
  const Machine& machine_;
  Loops loops_;
  int64_t depth_ = 0;  // 0 for loops that have no knob but their tile.
  int64_t columns_ = 0;
};

}  // namespace

SearchSpace searchSpace(const Kernel& kernel, const Machine& machine, std::span<const int64_t> sizes, Reach reach,
                        std::string_view around) {
  const std::optional<NodeId> anchor = ir::loop::anchorOf(kernel);
  if (!anchor) return {};
  const Loops loops = loopsFor(kernel, *anchor, machine);
  if (loops < Loops::Contraction) return {};

  const Node& node = kernel[*anchor];
  const Shape& second = kernel[node.operands[1]].type.shape;
  const std::string traits = traitsOf(kernel, *anchor, machine, loops);
  SearchSpace space{.problem = std::string(infoOf(node.op).name)};
  space.family = fmt::format("{} of rank {}{}", space.problem, node.type.rank(), traits);
  for (const Shape* shape : {&kernel[node.operands[0]].type.shape, &second, &node.attributes}) {
    const std::vector<int64_t> classes = sizeClass(*shape, sizes);
    space.problem += fmt::format(" [{}]", fmt::join(classes, ","));
    space.extents.insert(space.extents.end(), classes.begin(), classes.end());
  }
  space.problem += traits;
  const Size depth = loops == Loops::Attention ? second[second.size() - 2] * 2 : Product(kernel, *anchor).depth();
  space.cost = static_cast<double>((product(node.type.shape) * depth).evaluate(sizes));

  const Schedule usual = heuristic(kernel, *anchor, machine);
  const Schedule centre = around.empty() ? usual : parseSchedule(around);
  const Search search(kernel, *anchor, machine, sizes);
  std::set<Schedule> seen{usual, centre};
  for (const Schedule& each :
       reach == Reach::All ? search.all(usual) : search.near(centre, reach == Reach::Neighbours)) {
    if (seen.insert(each).second) space.candidates.push_back(each);
  }
  return space;
}

}  // namespace sol::cpu
