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
  const std::vector<NodeId> inputs =
      mapped(source.inputs(), [&](const Port& port) { return target.addInput(source[port.node].type, port); });
  const std::vector<NodeId> moved = copyNodes(target, source, inputs, rule, nodes);
  for (const Size& size : source.assumptions()) target.assume(size);
  for (const NodeId check : source.checks()) target.addCheck(moved[check]);
  for (Port port : source.outputs()) {
    port.node = moved[port.node];
    target.addOutput(std::move(port));
  }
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
  for (const auto& region : node.regions) assumptions_.insert(region->assumptions_.begin(), region->assumptions_.end());
  if (node.checkpoint == 0) node.checkpoint = checkpoint_;
  return intern(std::move(node));
}

NodeId Graph::addInput(Type type, Axes order, bool parameter, bool differentiable) {
  return addInput(std::move(type), Port{0, std::move(order), parameter, differentiable});
}

NodeId Graph::addInput(Type type, Port port) {
  requireOrder(type, port.order);
  Node node{Op::Input, {}, {static_cast<int64_t>(inputs_.size())}, std::move(type)};
  verifyNode(*this, node);
  port.node = intern(std::move(node));
  return inputs_.emplace_back(std::move(port)).node;
}

void Graph::addOutput(NodeId node, Axes order, bool differentiable) {
  addOutput({node, std::move(order), false, differentiable});
}

void Graph::addOutput(Port port) {
  requireNode(*this, port.node);
  const Node& node = (*this)[port.node];
  if (node.isTuple()) fail(SOL_INVALID, "output: %{} is a tuple", port.node);
  requireOrder(node.type, port.order);
  if (port.subarray && port.subarray->strides.size() != node.type.shape.size())
    fail(SOL_INVALID, "output: {} needs a stride for each dimension", node.type.text());
  outputs_.push_back(std::move(port));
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
  // A reshape would need a kernel of its own.
  while ((*this)[condition].op == Op::Reshape) condition = (*this)[condition].operands.front();
  const Node& node = (*this)[condition];
  if (node.type.dtype != DType::Bool || product(node.type.shape) != 1)
    fail(SOL_INVALID, "check: needs one bool, got {}", node.type.text());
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

Graph rewriteTuples(const Graph& source, const TupleRule& rule) {
  std::map<NodeId, std::vector<NodeId>> replaced;
  return rewriteInformed(source, [&](Graph& out, Node node, NodeId id) {
    if (node.op == Op::Result) {
      const auto found = replaced.find(source[id].operands.front());
      if (found != replaced.end()) return found->second.at(node.attributes.front().constant());
    } else if (node.isTuple()) {
      out.setCheckpoint(node.checkpoint);
      std::optional<std::vector<NodeId>> results = rule(out, node, id);
      out.setCheckpoint(0);
      if (results) {
        replaced[id] = std::move(*results);
        return -1;
      }
    }
    return out.add(std::move(node));
  });
}

Graph withEachRegion(const Graph& source, const std::function<Graph(const Graph&)>& pass) {
  return rewriteInformed(source, [&](Graph& out, Node node, NodeId) {
    for (auto& region : node.regions) region = std::make_shared<const Graph>(pass(*region));
    return out.add(std::move(node));
  });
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
  const auto add = [&](const Shape& sizes) {
    for (const Size& size : sizes) count = size.isConstant() ? count : std::max(count, *size.symbols().rbegin() + 1);
  };
  for (NodeId id = 0; id < graph.size(); ++id) {
    add(graph[id].attributes);
    add(graph[id].type.shape);
  }
  for (const Port& port : graph.outputs()) {
    if (!port.subarray) continue;
    add(port.subarray->strides);
    add({port.subarray->offset, port.subarray->elements});
  }
  return count;
}

std::vector<NodeId> inlineRegion(Graph& graph, const Graph& region, std::span<const NodeId> arguments) {
  const auto keep = [](Graph& out, Node node, NodeId) { return out.add(std::move(node)); };
  const std::vector<NodeId> moved = copyNodes(graph, region, arguments, keep, axesBetween(0, region.size()));
  for (const NodeId check : region.checks()) graph.addCheck(moved[check]);
  return mapped(region.outputs(), [&](const Port& port) { return moved[port.node]; });
}

bool hasChecks(const Node& node) {
  return std::ranges::any_of(node.regions, [](const auto& region) {
    const auto checks = [&](NodeId id) { return hasChecks((*region)[id]); };
    return !region->checks().empty() || std::ranges::any_of(axesBetween(0, region->size()), checks);
  });
}

}  // namespace sol::ir
