#include "ir/passes/quantization/entries.h"

#include <optional>

#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// Nothing for a node outside all runs.
using Entries = std::optional<std::set<NodeId>>;

Entries ofOperands(const Graph& graph, const Node& node, const std::vector<bool>& frozen,
                   const std::vector<Entries>& known) {
  const bool keepsSamples = node.family() == Family::Elementwise || node.op == Op::Concat || node.op == Op::PoolMax ||
                            node.op == Op::PoolSum || node.op == Op::ReduceSum || node.op == Op::Broadcast ||
                            node.op == Op::Reshape;
  if (!keepsSamples || node.type.rank() == 0) return std::nullopt;
  std::set<NodeId> all;
  for (const NodeId operand : node.operands) {
    const NodeId source = graph[operand].op == Op::Broadcast ? graph[operand].operands[0] : operand;
    if (frozen[source] || graph[source].op == Op::Constant) continue;
    const Entries& own = known[operand];
    if (!own || graph[operand].type.shape[0] != node.type.shape[0]) return std::nullopt;
    all.insert(own->begin(), own->end());
  }
  return all.empty() ? std::nullopt : Entries(all);
}

}  // namespace

std::map<NodeId, std::set<NodeId>> entriesBehindExits(const Graph& graph, const std::vector<bool>& frozen,
                                                      const NodeTest& isStatic, const NodeTest& staysInBytes) {
  std::vector<Entries> entries(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    entries[id] = isStatic(id) ? entries[node.operands[0]].value_or(std::set{node.operands[0]})
                               : ofOperands(graph, node, frozen, entries);
  }
  std::vector<bool> leaves(graph.size());
  for (const Port& port : graph.outputs()) leaves[port.node] = true;
  std::map<NodeId, std::set<NodeId>> exits;
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    const Entries& own = entries[id];
    const bool isOutside = !own || (leaves[id] && !staysInBytes(id));
    if (isStatic(id)) {
      if (own && isOutside) exits.emplace(id, *own);
    } else if (isOutside) {
      for (const NodeId operand : graph[id].operands) leaves[operand] = true;
    }
  }
  return exits;
}

}  // namespace sol::ir
