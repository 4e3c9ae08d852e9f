#include "ir/core/verifier.h"
#include "ir/library/calls.h"
#include "ir/library/layers.h"
#include "ir/passes/quantization.h"

namespace sol::ir {
namespace {

Value asContraction(Graph& graph, const Node& call, const Type& result) {
  const auto operand = [&](size_t i) { return storedAs({&graph, call.operands[i]}, DType::F32); };
  if (call.op == Op::LibraryMatmul) {
    const Value product = make(Op::Matmul, {operand(0), operand(1)});
    return call.operands.size() > 2 ? product + operand(2) : product;
  }
  const LibraryConvView conv{call};
  Shape attributes = pick(call.attributes, axesBetween(0, 3 * static_cast<int>(conv.rank())));
  attributes.push_back(conv.groups());
  return make(Op::Conv, {operand(0), operand(1)}, attributes, result.shape);
}

Graph withoutLibraryLayers(const Graph& graph, const std::set<int>& frozenInputs, const Precision& precision) {
  const std::vector<bool> frozen = frozenNodes(graph, frozenInputs);
  return rewriteTuples(graph, [&](Graph& out, const Node& call, NodeId id) -> std::optional<std::vector<NodeId>> {
    const bool multiplies = call.op == Op::LibraryMatmul && out[call.operands[1]].type.rank() == 2;
    const bool convolves = call.op == Op::LibraryConv && !LibraryConvView{call}.isTransposed();
    if (!(multiplies || convolves) || !precision.always.contains(convolves ? Op::Conv : Op::Matmul))
      return std::nullopt;
    const Type result = inferResults(out, call).front();
    if (!frozen[graph[id].operands[1]] || result.dtype == DType::F64) return std::nullopt;
    return std::vector{cast(asContraction(out, call, result), result.dtype).id};
  });
}

}  // namespace

Graph takeCalibration(const Graph& graph, Calibration& calibration) {
  return rewrite(graph, [&](Graph& out, Node node) {
    if (node.op != Op::Calibrated) return out.add(std::move(node));
    const Node& weights = out[node.operands[0]];
    const Node& statistics = out[node.operands[1]];
    if (weights.op == Op::Input && statistics.op == Op::Input)
      calibration[positionOf(weights)] = {positionOf(statistics), node.attributes[0] != 0};
    return node.operands[0];
  });
}

Graph exposeLayers(const Graph& network, const std::set<int>& frozenInputs, const Precision& precision) {
  const Graph graph = withoutLibraryLayers(network, frozenInputs, precision);
  const std::vector<bool> frozen = frozenNodes(graph, frozenInputs);
  return rewriteInformed(graph, [&](Graph& out, Node node, NodeId id) {
    const std::vector<NodeId>& sides = graph[id].operands;
    const bool isReversed = node.op == Op::Matmul && node.type.rank() == 2 && frozen[sides[0]] && !frozen[sides[1]];
    if (!isReversed) return out.add(std::move(node));
    return swapLastAxes(
               make(Op::Matmul, {swapLastAxes({&out, node.operands[1]}), swapLastAxes({&out, node.operands[0]})}))
        .id;
  });
}

}  // namespace sol::ir
