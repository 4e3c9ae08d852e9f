#include "ir/passes/quantization/stored_weights.h"

#include "ir/library/integers.h"

namespace sol::ir {

Value StoredWeights::add(Value x) {
  if (purpose_ == Purpose::Export) marked_.push_back(x.id);
  if (purpose_ != Purpose::Import) return x;
  frozen_.insert(static_cast<int>(x.graph->inputs().size()));
  return {x.graph, x.graph->addInput(x.node().type, axesBetween(0, x.rank()), true)};
}

Value StoredWeights::addNibbles(Value codes) {
  if (purpose_ != Purpose::Export && purpose_ != Purpose::Import) return codes;
  const int last = codes.rank() - 1;
  return make(Op::Unpack, {add(packedNibbles(codes, last))}, {last});
}

Graph StoredWeights::maker(const Graph& network) {
  Graph graph;
  std::vector<NodeId> moved(network.size());
  for (const Port& port : network.inputs())
    moved[port.node] = graph.addInput(network[port.node].type, port.order, port.parameter);
  for (NodeId id = 0; id < network.size(); ++id) {
    Node node = network[id];
    for (NodeId& operand : node.operands) operand = moved[operand];
    if (node.op != Op::Input) moved[id] = graph.add(std::move(node));
  }
  for (const NodeId id : marked_) graph.addOutput(moved[id], axesBetween(0, network[id].type.rank()));
  frozen_.clear();
  return graph;
}

}  // namespace sol::ir
