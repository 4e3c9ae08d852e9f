#include "ir/core/graph.h"

#include <algorithm>

#include "ir/core/verifier.h"

namespace sol::ir {
namespace {

void requireOrder(const Type& type, const Axes& order) {
  if (!isPermutation(order, type.rank())) {
    fail(SOL_INVALID, "the layout [{}] does not order the dimensions of {}", fmt::join(order, ", "), type.text());
  }
}

void requireNode(const Graph& graph, NodeId id) {
  if (id < 0 || id >= graph.size()) fail(SOL_INVALID, "%{} is used before it is defined", id);
}

// Copies `nodes` of `source`, given its inputs' new ids, and returns every new id.
std::vector<NodeId> copyNodes(Graph& target, const Graph& source, std::span<const NodeId> inputs,
                              const InformedRule& rule, const std::vector<NodeId>& nodes) {
  std::vector<NodeId> moved(source.size(), -1);
  for (size_t i = 0; i < inputs.size(); ++i) moved[source.inputs()[i].node] = inputs[i];
  for (const NodeId id : nodes) {
    Node node = source[id];
    if (node.op == Op::Input) continue;
    for (NodeId& operand : node.operands) operand = moved[operand];
    moved[id] = rule(target, std::move(node), id);
  }
  return moved;
}

InformedRule insideRegionsToo(const Rule& rule) {
  return [&rule](Graph& target, Node node, NodeId) {
    for (auto& region : node.regions) region = std::make_shared<const Graph>(rewrite(*region, rule));
    return rule(target, std::move(node));
  };
}

Graph copyGraph(const Graph& source, const InformedRule& rule, const std::vector<NodeId>& nodes) {
  Graph target;
  const std::vector<NodeId> inputs = mapped(source.inputs(), [&](const Port& port) {
    return target.addInput(source[port.node].type, port.order, port.parameter, port.differentiable);
  });
  const std::vector<NodeId> moved = copyNodes(target, source, inputs, rule, nodes);
  for (const Size& size : source.assumptions()) target.assume(size);
  for (const NodeId check : source.checks()) target.addCheck(moved[check]);
  for (const Port& port : source.outputs()) target.addOutput(moved[port.node], port.order, port.differentiable);
  std::vector<int> textures;
  for (const auto* ports : {&source.inputs(), &source.outputs()}) {
    std::ranges::transform(*ports, std::back_inserter(textures), &Port::texture);
  }
  target.setTextures(textures);
  return target;
}

}  // namespace

NodeId Graph::intern(Node node) {
  const auto [entry, added] = ids_.emplace(std::make_shared<const Node>(std::move(node)), size());
  if (added) nodes_.push_back(entry->first);
  return entry->second;
}

NodeId Graph::add(Node node) {
  if (node.op == Op::Input) fail(SOL_INVALID, "input: it has no port");
  for (const NodeId operand : node.operands) requireNode(*this, operand);
  verifyNode(*this, node);
  if (node.checkpoint == 0) node.checkpoint = checkpoint_;
  return intern(std::move(node));
}

NodeId Graph::addInput(Type type, Axes order, bool parameter, bool differentiable) {
  requireOrder(type, order);
  Node node{Op::Input, {}, {static_cast<int64_t>(inputs_.size())}, std::move(type)};
  verifyNode(*this, node);
  inputs_.push_back({intern(std::move(node)), std::move(order), parameter, differentiable});
  return inputs_.back().node;
}

void Graph::addOutput(NodeId node, Axes order, bool differentiable) {
  requireNode(*this, node);
  requireOrder((*this)[node].type, order);
  outputs_.push_back({node, std::move(order), false, differentiable});
}

void Graph::setTextures(std::span<const int> heights) {
  for (size_t i = 0; i < heights.size(); ++i) {
    Port& port = i < inputs_.size() ? inputs_[i] : outputs_.at(i - inputs_.size());
    port.texture = heights[i];
  }
}

void Graph::assume(const Size& size) {
  if (!provablyNonNegative(size)) assumptions_.insert(size);
}

void Graph::addCheck(NodeId condition) {
  requireNode(*this, condition);
  const Node& node = (*this)[condition];
  if (node.type != Type{DType::Bool, {}}) fail(SOL_INVALID, "check: needs bool[], got {}", node.type.text());
  const bool alwaysHolds = node.op == Op::Constant && node.value.integer != 0;
  if (!alwaysHolds && std::ranges::find(checks_, condition) == checks_.end()) checks_.push_back(condition);
}

Graph rewrite(const Graph& source, const Rule& rule) { return rewrite(source, rule, axesBetween(0, source.size())); }

Graph rewrite(const Graph& source, const Rule& rule, const std::vector<NodeId>& nodes) {
  return copyGraph(source, insideRegionsToo(rule), nodes);
}

Graph rewriteInformed(const Graph& source, const InformedRule& rule) {
  return copyGraph(source, rule, axesBetween(0, source.size()));
}

std::vector<int> useCounts(const Graph& graph) {
  std::vector<int> uses(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const NodeId operand : graph[id].operands) ++uses[operand];
  }
  for (const Port& port : graph.outputs()) ++uses[port.node];
  for (const NodeId check : graph.checks()) ++uses[check];
  return uses;
}

int symbolCount(const Graph& graph) {
  int count = 0;
  for (NodeId id = 0; id < graph.size(); ++id) {
    for (const Shape* sizes : {&graph[id].attributes, &graph[id].type.shape}) {
      for (const Size& size : *sizes) count = size.isConstant() ? count : std::max(count, *size.symbols().rbegin() + 1);
    }
  }
  return count;
}

NodeId inlineRegion(Graph& graph, const Graph& region, std::span<const NodeId> arguments, const Rule& rule) {
  return copyNodes(graph, region, arguments, insideRegionsToo(rule),
                   axesBetween(0, region.size()))[region.outputs().front().node];
}

}  // namespace sol::ir
