#include "ir/passes/kernels/walks.h"

#include <algorithm>
#include <cmath>

namespace sol::ir {
namespace {

// With more offsets than this, a walk's kernels take them as arguments.
constexpr size_t kMostConstantOffsets = 8;
// With more than this, each step also gets launches of its own. Shorter walks, such as over a few columns, are fused.
constexpr size_t kMostFusedSteps = 32;

struct Walk {
  int number;
  std::set<int64_t> starts;
};

}  // namespace

Walks::Walks(const Graph& graph) : axes_(graph.size()), offsets_(graph.size()) {
  findCounters(graph);
  // The tensor before any updates, the axis, and the length of each slice along it.
  std::map<std::tuple<NodeId, int, int64_t>, Walk> walks;
  std::vector<NodeId> origin = axesBetween(0, graph.size());
  const auto forEachAxis = [&](NodeId id, const auto& visit) {
    const Node& node = graph[id];
    if (node.op != Op::Slice && node.op != Op::Update) return;
    const NodeId whole = node.operands.front();
    const Shape& counts = (node.op == Op::Update ? graph[UpdateView{node}.part()] : node).type.shape;
    for (int axis = 0; axis < std::ssize(counts); ++axis) {
      const Size& start = node.attributes[axis];
      const bool isDense = node.op == Op::Update || SliceView{node}.step(axis) == 1;
      if (!isDense || !start.isConstant() || !counts[axis].isConstant() || counts[axis] == 0) continue;
      const std::tuple key(origin[whole], axis, counts[axis].constant());
      visit(walks.try_emplace(key, static_cast<int>(walks.size())).first->second, axis, start.constant(),
            counts[axis].constant());
    }
  };
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].op == Op::Update) origin[id] = origin[UpdateView{graph[id]}.base()];
    forEachAxis(id, [](Walk& walk, int, int64_t start, int64_t) { walk.starts.insert(start); });
  }
  for (NodeId id = 0; id < graph.size(); ++id) {
    const bool seesOperand = graph[id].family() == Family::View && graph[graph[id].operands[0]].op != Op::Update;
    if (seesOperand) offsets_[id] = offsets_[graph[id].operands[0]];
    forEachAxis(id, [&](const Walk& walk, int axis, int64_t start, int64_t count) {
      if (walk.starts.size() <= kMostConstantOffsets) return;
      axes_[id].push_back(axis);
      const bool overlaps = *walk.starts.rbegin() - *walk.starts.begin() < (std::ssize(walk.starts) - 1) * count;
      if (walk.starts.size() > kMostFusedSteps && !overlaps) offsets_[id][walk.number] = start;
    });
  }
}

void Walks::findCounters(const Graph& graph) {
  constexpr double kLargest = 1 << 24;
  std::map<Type, std::set<NodeId>> alike;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const bool isReal = node.type.dtype == DType::F32 || node.type.dtype == DType::F64;
    const double value = node.value.real;
    // Small numbers occur in every step, and the kernels are better for knowing them.
    if (node.op == Op::Constant && isReal && value > 2 && value < kLargest && value == std::floor(value))
      alike[node.type].insert(id);
  }
  for (auto& [type, constants] : alike) {
    if (constants.size() > kMostFusedSteps) counters_.merge(constants);
  }
}

bool areDifferentSteps(const WalkOffsets& a, const WalkOffsets& b) {
  return std::ranges::any_of(a, [&](const auto& entry) {
    const auto other = b.find(entry.first);
    return other != b.end() && other->second != entry.second;
  });
}

}  // namespace sol::ir
