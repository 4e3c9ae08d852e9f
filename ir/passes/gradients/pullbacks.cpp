#include "ir/passes/gradients/pullbacks.h"

#include <algorithm>

#include "ir/library/control.h"
#include "ir/library/layers.h"
#include "ir/ops/rows.h"
#include "ir/passes/loops/copier.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// The backward pass takes the same branch, and computes again what it needs of it.
Gradients ofIf(Graph& graph, const Node& node, const std::vector<bool>& wanted, const Gradients& ofResults) {
  std::array<Region, 2> regions;
  std::array<Values, 2> outputs;
  for (size_t side = 0; side < 2; ++side) {
    const RegionDerivative both = differentiateRegion(*node.regions[side], {wanted.begin() + 1, wanted.end()});
    Region& region = regions.at(side);
    Copier copy(both.graph, region.graph(), [&](NodeId id) -> std::optional<Value> {
      const Node& input = both.graph[id];
      if (input.op != Op::Input) return std::nullopt;
      if (id < both.backward) return region.capture({&graph, node.operands[positionOf(input) + 1]});
      const std::optional<Value>& given =
          ofResults[std::ranges::find(both.outputGradients, id) - both.outputGradients.begin()];
      return given ? region.capture(*given) : constant(region.graph(), input.type, {});
    });
    for (size_t i = 1; i < wanted.size(); ++i) {
      if (!wanted[i]) continue;
      const NodeId own = both.gradients[i - 1];
      outputs.at(side).push_back(own >= 0 ? copy(own)
                                          : constant(region.graph(), gradientType(graph[node.operands[i]].type), {}));
    }
  }
  const Values made = addIf({&graph, node.operands[0]}, regions[0], outputs[0], regions[1], outputs[1]);
  Gradients found(wanted.size());
  for (size_t i = 1, next = 0; i < wanted.size(); ++i) {
    if (wanted[i]) found[i] = made[next++];
  }
  return found;
}

}  // namespace

Node Pullbacks::moved(NodeId id) const {
  Node node = source_[id];
  for (NodeId& operand : node.operands) operand = copies_[operand].id;
  return node;
}

void Pullbacks::add(Node node) {
  const auto id = static_cast<NodeId>(copies_.size());
  const auto operand = [&](size_t i) { return Value{&target_, node.operands[i]}; };
  if (node.op == Op::CustomGradient) return copies_.push_back(operand(0));
  if (node.op == Op::Normalize && activity_.of(id))
    return copies_.push_back(normalized(operand(0), operand(1), axesOf(node)));
  if ((node.op == Op::Scan || node.op == Op::If) && activity_.of(id)) {
    const std::vector<bool> wanted = mapped(source_[id].operands, [&](NodeId x) { return activity_.of(x); });
    if (node.op == Op::Scan) {
      auto [scan, backward] = differentiateScan(target_, node, wanted);
      controls_[id] = std::move(backward);
      return copies_.push_back(scan);
    }
    controls_[id] = std::bind_front(ofIf, std::ref(target_), node, wanted);
  }
  copies_.push_back({&target_, target_.add(std::move(node))});
}

Gradients Pullbacks::pullBack(NodeId id, const Gradients& ofResults) const {
  if (const auto control = controls_.find(id); control != controls_.end()) return control->second(ofResults);
  const Node& node = source_[id];
  const OpInfo& info = infoOf(node.op);
  const bool onlyFirst = ofResults.front() && std::ranges::count_if(ofResults, &std::optional<Value>::has_value) == 1;
  if (info.gradient == nullptr || !onlyFirst) fail(SOL_UNSUPPORTED, "{}: SOL lacks its gradient", info.name);
  const Pullback pullback{moved(id), mapped(node.operands, [&](NodeId x) { return copies_[x]; }), copies_[id],
                          ofResults.front().value_or(Value{}), simt_};
  Gradients found(node.operands.size());
  for (size_t i = 0; i < found.size(); ++i) {
    if (activity_.flows(node, i)) found[i] = info.gradient(pullback, i);
  }
  return found;
}

RegionDerivative differentiateRegion(const Graph& region, const std::vector<bool>& wanted) {
  Graph source;
  const std::vector<NodeId> inputs = mapped(region.inputs(), [&](const Port& port) {
    return source.addInput(region[port.node].type, port.order, false, wanted[source.inputs().size()]);
  });
  const std::vector<NodeId> outputs = inlineRegion(source, region, inputs);
  Activity activity(source);
  RegionDerivative result;
  Graph& graph = result.graph;
  Pullbacks pullbacks(source, graph, activity);
  for (const Port& port : source.inputs())
    pullbacks.addInput({&graph, graph.addInput(source[port.node].type, port.order)});
  for (auto id = static_cast<NodeId>(inputs.size()); id < source.size(); ++id) pullbacks.add(pullbacks.moved(id));
  for (const NodeId check : source.checks()) graph.addCheck(pullbacks.copyOf(check).id);
  for (const Size& size : region.assumptions()) graph.assume(size);

  result.backward = graph.size();
  std::vector<Values> terms(source.size());
  for (const NodeId output : outputs) {
    const Type& type = source[output].type;
    const NodeId given = isFloat(type.dtype) ? graph.addInput(gradientType(type), axesBetween(0, type.rank())) : -1;
    result.outputs.push_back(pullbacks.copyOf(output).id);
    result.outputGradients.push_back(given);
    if (activity.of(output)) terms[output].push_back({&graph, given});
  }
  std::map<NodeId, Gradients> ofTuples;
  for (NodeId id = source.size() - 1; id >= std::ssize(inputs); --id) {
    const Node& node = source[id];
    if (terms[id].empty() && !ofTuples.contains(id)) continue;
    if (node.op == Op::Result) {
      Gradients& ofTuple = ofTuples[node.operands.front()];
      ofTuple.resize(inferResults(source, source[node.operands.front()]).size());
      ofTuple[numberOf(node)] = sumOf(terms[id]);
      continue;
    }
    const Gradients found = pullbacks.pullBack(id, node.isTuple() ? ofTuples[id] : Gradients{sumOf(terms[id])});
    for (size_t i = 0; i < found.size(); ++i) {
      if (const std::optional<Value>& term = found[i]) terms[node.operands[i]].push_back(*term);
    }
  }
  result.gradients = mapped(inputs, [&](NodeId id) { return terms[id].empty() ? -1 : sumOf(terms[id]).id; });
  return result;
}

}  // namespace sol::ir
