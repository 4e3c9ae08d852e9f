#include "ir/passes/gradients/overwrite_saved.h"

#include <algorithm>

#include "ir/library/arrays.h"
#include "ir/passes/kernels/in_place.h"

namespace sol::ir {
namespace {

constexpr size_t kMostMovedNodes = 64;
constexpr int64_t kLeastOverwrittenBytes = 1 << 18;

// Whether a node has its values without a tensor of its own size in memory.
bool isSpread(const Graph& graph, NodeId id) {
  while (showsAll(graph[id]) || graph[id].op == Op::Pad) id = graph[id].operands.front();
  return graph[id].op == Op::Broadcast || (graph[id].family() == Family::Leaf && graph[id].op != Op::Input);
}

// The nodes that compute `result` from `tensor` and spread values, element by element. Empty if it takes anything else.
std::set<NodeId> chainBetween(const Graph& graph, NodeId tensor, NodeId result) {
  std::set<NodeId> chain;
  bool readsTensor = false;
  for (std::vector open{result}; !open.empty();) {
    const NodeId id = open.back();
    open.pop_back();
    readsTensor = readsTensor || id == tensor;
    if (id == tensor || isSpread(graph, id) || !chain.insert(id).second) continue;
    const Node& node = graph[id];
    if (node.family() != Family::Elementwise || node.op == Op::CustomGradient || chain.size() > kMostMovedNodes)
      return {};
    open.insert(open.end(), node.operands.begin(), node.operands.end());
  }
  return readsTensor ? chain : std::set<NodeId>();
}

// Whether a view is a slice that leaves out only a few whole rows, as one does that shifts logits against their labels.
bool dropsFewRows(Value view) {
  if (view.node().op != Op::Slice || view.rank() < 2) return false;
  const Shape& whole = (*view.graph)[view.node().operands.front()].type.shape;
  const auto isDense = [&](int axis) { return SliceView{view.node()}.step(axis) == 1; };
  return std::ranges::all_of(axesBetween(0, view.rank()), isDense) && view.shape().back() == whole.back() &&
         product(view.shape()).nominal() * 8 >= product(whole).nominal() * 7;
}

// `x` has the view's shape, and gets that of its operand. What a slice has left out is 0.
Value beforeView(const Node& view, Value x) {
  const Shape whole = (*x.graph)[view.operands.front()].type.shape;
  if (view.op == Op::Reshape) return reshape(x, whole);
  if (view.op == Op::Permute) return permute(x, inverse(axesOf(view)));
  for (int axis = 0; axis < x.rank(); ++axis)
    x = padAxis(x, axis, SliceView{view}.start(axis), whole[axis], constant(*x.graph, {x.dtype(), {}}, {}));
  return x;
}

NodeId behindAliases(const Graph& graph, NodeId id) {
  while (isAlias(graph, graph[id])) id = graph[id].operands.front();
  return id;
}

// The nodes of a backward stage that depend on a gradient, and that lie in memory however the stage is fused.
std::set<NodeId> storedGradients(const Graph& graph, const Stage& stage, int forwardBuffers) {
  std::vector<bool> isLate(graph.size());
  std::set<NodeId> stored;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    isLate[id] = node.op == Op::Input && stage.inputs[positionOf(node)] >= forwardBuffers;
    for (const NodeId operand : node.operands) {
      isLate[id] = isLate[id] || isLate[operand];
      if (node.family() == Family::Contraction) stored.insert(behindAliases(graph, operand));
    }
  }
  for (const Port& port : graph.outputs()) stored.insert(port.node);
  std::erase_if(stored, [&](NodeId id) { return !isLate[id]; });
  return stored;
}

// Whether `result` is an elementwise function of `tensor`, and nothing else needs the tensor.
bool consumes(const Graph& graph, NodeId result, NodeId tensor) {
  const std::set<NodeId> chain = chainBetween(graph, tensor, result);
  if (chain.empty()) return false;
  std::vector<bool> needsTensor(graph.size());
  for (NodeId id = tensor; id < graph.size(); ++id) {
    const auto needs = [&](NodeId operand) { return needsTensor[operand]; };
    needsTensor[id] = id == tensor || (id != result && std::ranges::any_of(graph[id].operands, needs));
  }
  return std::ranges::none_of(graph.outputs(), [&](const Port& port) { return needsTensor[port.node]; });
}

// Makes `gradient` an output that aliases the stage's input, unless it has another layout.
void alias(Stages& stages, size_t number, size_t input, NodeId gradient, const DeviceTraits& device) {
  Graph& graph = stages.graphs[number];
  const Axes order = graph.inputs()[input].order;
  const auto output = std::ranges::find(graph.outputs(), gradient, &Port::node) - graph.outputs().begin();
  const bool isNew = output == std::ssize(graph.outputs());
  if (order != (isNew ? chooseLayouts(graph, device)[gradient] : graph.outputs()[output].order)) return;
  if (isNew) {
    graph.addOutput(gradient, order);
    stages.stages[number].outputs.push_back(static_cast<int>(stages.buffers.size()));
    stages.buffers.push_back({graph[gradient].type, order});
  }
  graph.setAlias(input, static_cast<int>(output));
}

}  // namespace

std::optional<Value> gradientBeforeView(Value view, Value gradient) {
  Graph& graph = *view.graph;
  if (!showsAll(view.node()) && !dropsFewRows(view)) return std::nullopt;
  const std::set<NodeId> chain = chainBetween(graph, view.id, gradient.id);
  if (chain.empty()) return std::nullopt;
  const Value source{&graph, view.node().operands.front()};
  std::map<NodeId, Value> moved{{view.id, source}};
  for (const NodeId id : chain) {
    Node node = graph[id];
    for (NodeId& operand : node.operands)
      operand = (moved.contains(operand) ? moved.at(operand) : beforeView(view.node(), {&graph, operand})).id;
    node.type.shape = source.shape();
    moved.emplace(id, Value{&graph, graph.add(std::move(node))});
  }
  if (showsAll(view.node())) return moved.at(gradient.id);
  const Value isShown = constant(graph, {DType::Bool, view.shape()}, Scalar::ofReal(DType::Bool, 1));
  return select(beforeView(view.node(), isShown), moved.at(gradient.id), 0);
}

void overwriteSavedTensors(Stages& stages, const DeviceTraits& device) {
  const std::vector<int>& saved = stages.stages.front().outputs;
  const int forwardBuffers = std::ranges::max(saved) + 1;
  std::map<int, int> readers;
  for (const Stage& stage : stages.stages) {
    for (const int buffer : stage.inputs) ++readers[buffer];
  }
  for (size_t number = 1; number < stages.stages.size(); ++number) {
    const Graph& graph = stages.graphs[number];
    const std::set<NodeId> gradients = storedGradients(graph, stages.stages[number], forwardBuffers);
    for (size_t input = 0; input < graph.inputs().size(); ++input) {
      const int buffer = stages.stages[number].inputs[input];
      const NodeId tensor = graph.inputs()[input].node;
      const Type& type = graph[tensor].type;
      const bool isLarge = product(type.shape).nominal() * bytesOf(type.dtype) >= kLeastOverwrittenBytes;
      if (!isLarge || readers[buffer] > 1 || std::ranges::count(saved, buffer) == 0) continue;
      const auto gradient = std::ranges::find_if(
          gradients, [&](NodeId id) { return graph[id].type == type && consumes(graph, id, tensor); });
      if (gradient != gradients.end()) alias(stages, number, input, *gradient, device);
    }
  }
}

}  // namespace sol::ir
