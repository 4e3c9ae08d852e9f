#include "ir/library/control.h"
#include "ir/passes/loops/copier.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// Which of the body's nodes the wanted results need. It adds to `wanted` the states that those read.
std::vector<bool> liveNodes(const ScanView& scan, std::set<int>& wanted) {
  const Graph& body = scan.body();
  std::vector<bool> live(body.size());
  std::vector<NodeId> open = body.checks();
  for (const int result : wanted) open.push_back(body.outputs()[result].node);
  while (!open.empty()) {
    const NodeId id = open.back();
    open.pop_back();
    if (live[id]) continue;
    live[id] = true;
    const Node& node = body[id];
    open.insert(open.end(), node.operands.begin(), node.operands.end());
    if (node.op != Op::Input || positionOf(node) >= scan.states()) continue;
    wanted.insert(positionOf(node));
    open.push_back(body.outputs()[positionOf(node)].node);
  }
  return live;
}

std::vector<NodeId> pruned(Graph& out, const Node& node, std::set<int> wanted) {
  const ScanView scan{node};
  const Graph& old = scan.body();
  const std::vector<bool> live = liveNodes(scan, wanted);
  const auto operand = [&](int position) { return Value{&out, node.operands[position]}; };
  Region body;
  Values states;
  Values sequences;
  std::map<int, Value> inputs;
  for (int i = 0; i < scan.firstArgument(); ++i) {
    const NodeId id = old.inputs()[i].node;
    const bool isState = i < scan.states();
    if (isState ? !wanted.contains(i) : !live[id]) continue;
    if (!isState && operand(i).node().op == Op::Constant) {
      inputs.emplace(i, constant(body.graph(), old[id].type, operand(i).node().value));
      continue;
    }
    inputs.emplace(i, body.addInput(old[id].type));
    Values& kind = isState ? states : sequences;
    kind.push_back(operand(i));
  }
  Copier copy(old, body.graph(), [&](NodeId id) -> std::optional<Value> {
    if (old[id].op != Op::Input) return std::nullopt;
    const int position = positionOf(old[id]);
    return position < scan.firstArgument() ? inputs.at(position) : body.capture(operand(position));
  });
  copy.addConditions();
  const Values outputs = mapped(wanted, [&](int result) { return copy(old.outputs()[result].node); });
  const Values made = addScan(out, scan.steps(), states, sequences, scan.reverses(), body, outputs);
  std::vector<NodeId> results(old.outputs().size(), -1);
  for (size_t i = 0; const int result : wanted) results[result] = made[i++].id;
  return results;
}

}  // namespace

Graph pruneScans(const Graph& source) {
  const Graph graph = withEachRegion(source, pruneScans);
  std::map<NodeId, std::set<int>> wanted;
  for (NodeId id = 0; id < graph.size(); ++id) {
    if (graph[id].op == Op::Result) wanted[graph[id].operands.front()].insert(numberOf(graph[id]));
  }
  return rewriteTuples(graph, [&](Graph& out, const Node& node, NodeId id) {
    return node.op == Op::Scan ? std::optional(pruned(out, node, wanted[id])) : std::nullopt;
  });
}

}  // namespace sol::ir
