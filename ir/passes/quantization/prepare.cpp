#include "ir/core/verifier.h"
#include "ir/library/arrays.h"
#include "ir/library/calls.h"
#include "ir/library/layers.h"
#include "ir/passes/quantization.h"
#include "ir/passes/quantization/quantized.h"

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

// The gather behind any widening and transposing, if it picks whole matrices.
std::optional<NodeId> pickBehind(const Graph& graph, NodeId id) {
  const auto transposes = [&] { return graph[id].op == Op::Permute && axesOf(graph[id]) == Axes{0, 2, 1}; };
  while (transposes() || (graph[id].op == Op::Cast && isAlias(graph, graph[id]))) id = graph[id].operands[0];
  return picksWholeMatrices(graph, graph[id]) ? std::optional(id) : std::nullopt;
}

// The stack from which a gather alone would pick those matrices.
Value stackBehind(Value x) {
  const Value operand{x.graph, x.node().operands[0]};
  if (x.node().op == Op::Gather) return operand;
  return x.node().op == Op::Cast ? cast(stackBehind(operand), x.dtype()) : swapLastAxes(stackBehind(operand));
}

Value pickedLast(Value x) {
  const std::optional<NodeId> pick = pickBehind(*x.graph, x.id);
  return pick ? lookUp(stackBehind(x), 0, choicesOf({x.graph, *pick})) : x;
}

// The same views of a dequantized tensor, without the casts between them.
std::optional<Value> unrounded(Value x) {
  Node node = x.node();
  if (node.op == Op::Dequantize) return x;
  if (node.family() != Family::View && (node.op != Op::Cast || widened(x.dtype()) != DType::F32)) return std::nullopt;
  const std::optional<Value> source = unrounded({x.graph, node.operands[0]});
  if (!source || node.op == Op::Cast) return source;
  std::tie(node.operands[0], node.type.dtype) = std::pair(source->id, DType::F32);
  return Value{x.graph, x.graph->add(std::move(node))};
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
    if (node.op == Op::Cast && node.type.dtype == DType::F32 && !frozen[id]) {
      if (const std::optional<Value> wide = unrounded({&out, node.operands[0]})) return wide->id;
    }
    if (node.op != Op::Matmul) return out.add(std::move(node));
    const auto hasWeights = [&](size_t side) {
      const std::optional<NodeId> pick = pickBehind(graph, graph[id].operands[side]);
      if (pick) return static_cast<bool>(frozen[graph[*pick].operands[0]]);
      return node.type.rank() == 2 && frozen[graph[id].operands[side]];
    };
    const Value left{&out, node.operands[0]};
    const Value right{&out, node.operands[1]};
    if (hasWeights(1)) return make(Op::Matmul, {left, pickedLast(right)}).id;
    if (!hasWeights(0) || right.rank() != left.rank()) return out.add(std::move(node));
    return swapLastAxes(make(Op::Matmul, {swapLastAxes(right), pickedLast(swapLastAxes(left))})).id;
  });
}

}  // namespace sol::ir
