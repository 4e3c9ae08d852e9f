// Walks from the outputs to the inputs. A node joins the kernel that uses it if that kernel would compute each of its
// elements just once; otherwise it is stored, and starts a kernel of its own.
#include <algorithm>

#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

constexpr NodeId kNone = -1;

// The most operators that are repeated wherever needed, when they read no memory.
constexpr int kFreeOperators = 6;

struct Use {
  NodeId kernel = kNone;
  // The nearest node on the way from the kernel's output that changes the coordinates, if any.
  NodeId via = kNone;
  bool shared = false;  // By several kernels, or along several ways in one.
  bool reread = false;  // Each element several times over, as a broadcast or a contraction does.

  void add(const Use& other) {
    shared = shared || other.shared || (kernel != kNone && (kernel != other.kernel || via != other.via));
    reread = reread || other.reread;
    kernel = other.kernel;
    via = other.via;
  }
};

// Such a gather only moves a base address, as when a product chooses among the weights of several experts.
bool picksWholeMatrices(const Graph& graph, const Node& node) {
  if (node.op != Op::Gather || node.type.rank() != 3 || node.operands.size() != 4) return false;
  const Node& choice = graph[node.operands[1]];
  const auto staysInPlace = [&](int axis) {
    const Node& coordinate = graph[node.operands[axis + 1]];
    const bool isConstantAlong = choice.op == Op::Broadcast && graph[choice.operands[0]].type.shape[axis] == 1;
    return coordinate.op == Op::Iota && coordinate.attributes.front() == axis && isConstantAlong;
  };
  return staysInPlace(1) && staysInPlace(2);
}

bool costsNothing(const Graph& graph, const Node& node) {
  return isAlias(graph, node) || picksWholeMatrices(graph, node);
}

// A kernel that packs weights can round them on the way.
bool roundsWeights(const Graph& graph, const Node& node, const DeviceTraits& device) {
  if (device.featureBlock == 0 || node.op != Op::Cast || !isHalf(node.type.dtype)) return false;
  const Node& source = graph[node.operands.front()];
  return source.op == Op::Input && graph.inputs()[source.attributes.front().constant()].parameter;
}

bool readsRepeatedly(const Graph& graph, const Node& node, size_t operand) {
  if ((node.op == Op::Attention || node.op == Op::AttentionGradient) && operand == 5) return false;
  if (node.op == Op::Attention && operand == 4 && graph[node.operands[4]].op == Op::Add) return false;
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

// The nodes that a few plain operators make of one tensor that is in memory anyway. Several kernels that each compute
// such a node read no more than if it were stored.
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

// The last frozen nodes on the way to those that change, apart from views and what costs next to nothing.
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
  std::vector<bool> stored = frozenResults(graph, frozen, cost);
  for (const Port& port : graph.inputs()) stored[port.node] = true;
  for (const Port& port : graph.outputs()) stored[port.node] = true;
  for (const NodeId check : graph.checks()) stored[check] = true;

  std::vector<Use> uses(graph.size());
  std::vector<bool> anchored(graph.size());
  std::vector<int> operators(graph.size());
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    Use use = uses[id];
    if (use.kernel == kNone && !stored[id]) continue;
    if (node.family() == Family::Scatter || node.op == Op::Recur || node.op == Op::Pack) stored[id] = true;
    for (const NodeId operand : node.operands) stored[operand] = stored[operand] || node.op == Op::Recur;
    if (!stored[id] && cheap[id]) {
      stored[id] = use.reread;
    } else if (!stored[id] && !costsNothing(graph, node) && !roundsWeights(graph, node, device) &&
               cost[id] > kFreeOperators) {
      const bool needsTheOutput = isAnchor(node) || epilogue[id];
      stored[id] = use.shared || use.reread || operators[use.kernel] >= device.fusionLimit ||
                   (needsTheOutput && use.via != kNone) || (isAnchor(node) && anchored[use.kernel]);
    }
    if (stored[id]) use = {id};
    if (!costsNothing(graph, node)) ++operators[use.kernel];
    if (isAnchor(node)) anchored[use.kernel] = true;
    if (node.family() != Family::Elementwise) use.via = id;
    for (size_t i = 0; i < node.operands.size(); ++i) {
      uses[node.operands[i]].add({use.kernel, use.via, use.shared, use.reread || readsRepeatedly(graph, node, i)});
    }
  }
  return stored;
}

}  // namespace sol::ir
