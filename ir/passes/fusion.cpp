// Walks from the outputs to the inputs. A node joins the kernel that uses it if that kernel would compute each of its
// elements just once; otherwise it is materialized, and starts a kernel of its own.
#include <algorithm>

#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

constexpr NodeId kNone = -1;

// A node that reads no memory and takes at most this many operators is recomputed wherever it is needed.
constexpr int kFreeOperators = 6;

struct Use {
  NodeId kernel = kNone;
  // The nearest node on the way from the kernel's output that changes the coordinates, if any.
  NodeId via = kNone;
  bool shared = false;  // Whether several kernels use it, or one kernel by several paths.
  bool reread = false;  // Whether each element is read several times, as by a broadcast or a contraction.

  void add(const Use& other) {
    shared = shared || other.shared || (kernel != kNone && (kernel != other.kernel || via != other.via));
    reread = reread || other.reread;
    kernel = other.kernel;
    via = other.via;
  }
};

// Such a gather only moves a base address, as when a matmul chooses among the weights of several experts.
bool picksWholeMatrices(const Graph& graph, const Node& node) {
  if (node.op != Op::Gather || node.type.rank() != 3 || node.operands.size() != 4) return false;
  const Node& choice = graph[node.operands[1]];
  const auto staysInPlace = [&](int axis) {
    const Node& coordinate = graph[node.operands[axis + 1]];
    const bool isConstantAlong = choice.op == Op::Broadcast && graph[choice.operands[0]].type.shape[axis] == 1;
    return coordinate.op == Op::Iota && axisOf(coordinate) == axis && isConstantAlong;
  };
  return staysInPlace(1) && staysInPlace(2);
}

bool costsNothing(const Graph& graph, const Node& node) {
  return isAlias(graph, node) || picksWholeMatrices(graph, node);
}

// A kernel that packs weights can round them on the way.
bool roundsWeights(const Graph& graph, const Node& node, const DeviceTraits& device) {
  if (device.channelBlock == 0 || node.op != Op::Cast || !isHalf(node.type.dtype)) return false;
  const Node& source = graph[node.operands.front()];
  return source.op == Op::Input && graph.portOf(source).parameter;
}

bool readsRepeatedly(const Graph& graph, const Node& node, size_t operand) {
  if (isAttention(node) && operand == AttentionView::kFactors) return false;
  const bool isBias = node.op == Op::Attention && operand == AttentionView::kBias;
  if (isBias && graph[node.operands[operand]].op == Op::Add) return false;
  if (node.op == Op::Broadcast || node.family() == Family::Contraction) return true;
  if (node.op == Op::Gather) return operand == 0;
  if (node.family() == Family::Scatter) return false;
  return graph[node.operands[operand]].type.rank() < node.type.rank() && node.op != Op::Reshape;
}

// The operators that each node takes to compute from constants and coordinates alone, or more than kFreeOperators.
std::vector<int> costWithoutMemory(const Graph& graph) {
  std::vector<int> cost(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const bool free = node.op != Op::Input && node.family() != Family::Assembly && !isAnchor(node);
    cost[id] = !free ? kFreeOperators + 1 : node.family() == Family::Elementwise ? 1 : 0;
    for (const NodeId operand : node.operands) cost[id] = std::min(cost[id] + cost[operand], kFreeOperators + 1);
  }
  return cost;
}

// The nodes that a few cheap operators compute from one tensor that is in memory anyway. Recomputing such a node in
// each kernel reads no more memory than materializing it would.
std::vector<bool> cheapToRepeat(const Graph& graph) {
  constexpr int kMostOperators = 12;
  constexpr std::array kPlain{Op::Add,  Op::Sub,       Op::Mul,   Op::Neg, Op::Max, Op::Min, Op::Relu,  Op::Clamp,
                              Op::Less, Op::LessEqual, Op::Equal, Op::And, Op::Or,  Op::Not, Op::Select};
  std::vector<int> users(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId operand : graph[id].operands) ++users[operand];
  }
  std::vector<bool> cheap(graph.size());
  std::vector<NodeId> source(graph.size(), kNone);
  std::vector<int> cost(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    std::set<NodeId> tensors;
    for (const NodeId operand : node.operands) {
      if (graph[operand].op == Op::Broadcast || graph[operand].op == Op::Constant) continue;
      tensors.insert(cheap[operand] ? source[operand] : operand);
      cost[id] = std::max(cost[id], cheap[operand] ? cost[operand] : 0);
    }
    if (tensors.size() != 1 || ++cost[id] > kMostOperators || std::ranges::count(kPlain, node.op) == 0) continue;
    source[id] = *tensors.begin();
    cheap[id] = graph[source[id]].op == Op::Input || users[source[id]] > 2;
  }
  return cheap;
}

// The elementwise nodes that could be an anchor's epilogue.
std::vector<bool> epilogues(const Graph& graph) {
  std::vector<bool> result(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    result[id] = graph[id].family() == Family::Elementwise &&
                 std::ranges::any_of(graph[id].operands, [&](NodeId x) { return isAnchor(graph[x]) || result[x]; });
  }
  return result;
}

// The frozen nodes that prepacking materializes: those that feed a node which is not frozen. It looks through views,
// and leaves out what costs next to nothing.
std::vector<bool> frozenResults(const Graph& graph, const std::set<int>& inputs, const std::vector<int>& cost) {
  const std::vector<bool> frozen = frozenNodes(graph, inputs);
  std::vector<bool> results(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (frozen[id]) continue;
    for (NodeId operand : graph[id].operands) {
      while (isAlias(graph, graph[operand])) operand = graph[operand].operands.front();
      if (frozen[operand] && cost[operand] > kFreeOperators) results[operand] = true;
    }
  }
  return results;
}

}  // namespace

std::vector<bool> fuse(const Graph& graph, const DeviceTraits& device, const std::set<int>& frozen) {
  const std::vector<int> cost = costWithoutMemory(graph);
  const std::vector<bool> epilogue = epilogues(graph);
  const std::vector<bool> cheap = cheapToRepeat(graph);
  std::vector<bool> materialized = frozenResults(graph, frozen, cost);
  for (const Port& port : graph.inputs()) materialized[port.node] = true;
  for (const Port& port : graph.outputs()) materialized[port.node] = true;
  for (const NodeId check : graph.checks()) materialized[check] = true;

  std::vector<Use> uses(graph.size());
  std::vector<bool> anchored(graph.size());
  std::vector<int> operators(graph.size());
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    Use use = uses[id];
    if (use.kernel == kNone && !materialized[id]) continue;
    if (node.family() == Family::Scatter || node.op == Op::Scan || node.op == Op::Pack) materialized[id] = true;
    for (const NodeId operand : node.operands) materialized[operand] = materialized[operand] || node.op == Op::Scan;
    const bool negligible =
        costsNothing(graph, node) || roundsWeights(graph, node, device) || cost[id] <= kFreeOperators;
    if (!materialized[id] && cheap[id]) {
      materialized[id] = use.reread;
    } else if (!materialized[id] && !negligible) {
      const bool wouldBeRecomputed = use.shared || use.reread;
      const bool kernelIsFull = operators[use.kernel] >= device.fusionLimit;
      const bool needsOutputCoordinates = (isAnchor(node) || epilogue[id]) && use.via != kNone;
      const bool isSecondAnchor = isAnchor(node) && anchored[use.kernel];
      materialized[id] = wouldBeRecomputed || kernelIsFull || needsOutputCoordinates || isSecondAnchor;
    }
    if (materialized[id]) use = {id};
    if (!costsNothing(graph, node)) ++operators[use.kernel];
    if (isAnchor(node)) anchored[use.kernel] = true;
    if (node.family() != Family::Elementwise) use.via = id;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      uses[node.operands[i]].add({use.kernel, use.via, use.shared, use.reread || readsRepeatedly(graph, node, i)});
    }
  }
  return materialized;
}

}  // namespace sol::ir
