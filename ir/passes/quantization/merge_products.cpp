// One long stream of weights comes from memory faster than several short ones, and threads meet once instead of after
// each. The results are slices of one tensor.
#include <algorithm>
#include <utility>

#include "ir/library/arrays.h"
#include "ir/passes/quantization.h"

namespace sol::ir {
namespace {

using View = GroupedMatmulView;

// An operand as it is stored.
NodeId unwidened(const Graph& graph, NodeId id) { return graph[id].op == Op::Cast ? graph[id].operands[0] : id; }

// Equal for the products that can be merged.
std::pair<std::vector<NodeId>, std::vector<DType>> keyOf(const Graph& graph, const Node& product) {
  const std::span operands = product.operands;
  return {{operands.begin(), operands.begin() + View::kWords},
          mapped(operands.subspan(View::kWords), [&](NodeId id) { return graph[unwidened(graph, id)].type.dtype; })};
}

// What is worked out from the result element by element would lose its place as an epilogue. That pays only for a
// language model's layers, whose rotated inputs show what they are.
bool hasRotatedInput(const Graph& graph, const Node& product) {
  NodeId id = product.operands[View::kScales];
  while (graph[id].op != Op::Hadamard && !graph[id].operands.empty() && graph[id].family() != Family::Contraction)
    id = graph[id].operands[0];
  return graph[id].op == Op::Hadamard;
}

NodeId firstInputBehind(const Graph& graph, NodeId id) {
  while (!graph[id].operands.empty()) id = graph[id].operands[0];
  return id;
}

}  // namespace

Graph mergeProducts(const Graph& network, const std::set<int>& frozen) {
  const Graph graph = withFrozenFirst(network, frozen);
  std::map<decltype(keyOf(graph, graph[0])), std::vector<NodeId>> families;
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    if (node.op == Op::GroupedMatmul && !View{graph, node}.hasChoices() && hasRotatedInput(graph, node))
      families[keyOf(graph, node)].push_back(id);
  }
  std::vector<NodeId> copies = axesBetween(0, graph.size());
  return rewriteInformed(graph, [&](Graph& out, Node node, NodeId id) {
    const auto found = node.op == Op::GroupedMatmul ? families.find(keyOf(graph, graph[id])) : families.end();
    if (found == families.end() || found->second.size() == 1) return copies[id] = out.add(std::move(node));
    // The order of the weights among the inputs is the same in all of a model's plans, which then share their copy.
    std::vector<NodeId> members = found->second;
    std::ranges::sort(members, {},
                      [&](NodeId member) { return firstInputBehind(graph, graph[member].operands[View::kWords]); });
    for (size_t i = View::kWords; i < node.operands.size(); ++i) {
      const auto partOf = [&](NodeId member) {
        return Value{&out, copies[unwidened(graph, graph[member].operands[i])]};
      };
      node.operands[i] =
          cast(make(Op::Pack, {concat(mapped(members, partOf), 0)}), out[node.operands[i]].type.dtype).id;
    }
    Size start = 0;
    for (const NodeId member : std::span(members.begin(), std::ranges::find(members, id)))
      start = start + graph[graph[member].operands[View::kWords]].type.shape[0] * View::kBlock;
    const Size count =
        std::exchange(node.type.shape.back(), out[node.operands[View::kWords]].type.shape[0] * View::kBlock);
    const int last = node.type.rank() - 1;
    return slice({&out, out.add(std::move(node))}, last, start, count).id;
  });
}

}  // namespace sol::ir
