// Arithmetic stays in float32. What changes is which operands are rounded to 16 bits first, and which results are kept
// in memory at that width. A device may multiply rounded operands without widening them.
#include <algorithm>

#include "ir/library/calls.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

bool isTensor(const Node& node) { return node.type.dtype == DType::F32 && node.type.rank() > 0; }

// Which results may be kept at 16 bits.
std::vector<bool> narrowResults(const Graph& graph, const Precision& precision) {
  std::vector<bool> narrow(graph.size());
  // Weights, constants and broadcasts are neutral: as operands, they do not keep a result from being 16 bits wide.
  std::vector<bool> neutral(graph.size());
  for (NodeId id = 0; id < graph.size(); ++id) {
    const Node& node = graph[id];
    const auto isNeutral = [&](NodeId x) { return neutral[x] || !isTensor(graph[x]); };
    neutral[id] = node.op == Op::Input ? graph.portOf(node).parameter
                                       : node.op == Op::Broadcast || std::ranges::all_of(node.operands, isNeutral);
    // To round an update would be to write its whole tensor again.
    const bool moves = node.family() == Family::View || (node.family() == Family::Assembly && node.op != Op::Update);
    const bool follows = precision.follow.contains(node.op) || moves;
    const bool fed =
        !neutral[id] && std::ranges::all_of(node.operands, [&](NodeId x) { return narrow[x] || isNeutral(x); });
    narrow[id] = isTensor(node) && (precision.always.contains(node.op) || (follows && fed));
  }
  return narrow;
}

// Which results an output or an operator of neither list reads, directly or through views. Those keep all their digits.
std::vector<bool> wantedWhole(const Graph& graph, const Precision& precision) {
  std::vector<bool> whole(graph.size());
  for (const Port& port : graph.outputs()) whole[port.node] = true;
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    const Node& node = graph[id];
    const bool listed = precision.always.contains(node.op == Op::AttentionForward ? Op::Attention : node.op) ||
                        precision.follow.contains(node.op) || node.family() == Family::Assembly;
    if (node.family() == Family::View ? !whole[id] : listed) continue;
    for (const NodeId operand : node.operands) whole[operand] = true;
  }
  return whole;
}

// Rounds `x` to `dtype` and widens it again. The casts go before any views, to fuse with the kernel that makes `x`.
Value rounded(Value x, DType dtype) {
  Node node = x.node();
  if (node.op == Op::Cast && (*x.graph)[node.operands.front()].type.dtype == dtype) return x;
  if (node.family() != Family::View) return cast(cast(x, dtype), DType::F32);
  node.operands.front() = rounded({x.graph, node.operands.front()}, dtype).id;
  return {x.graph, x.graph->add(std::move(node))};
}

// Attention's scale, bias and dropout factors are not multiplied as matrices.
bool isRounded(const Node& node, size_t operand) {
  return !isAttention(node) || operand <= AttentionView::kValue || operand == AttentionView::kOutputGradient;
}

// A library's matmul or convolution takes its operands at 16 bits, and gives its results so, as under autocast.
Graph withNarrowCalls(const Graph& graph, const Precision& precision) {
  return rewriteTuples(graph, [&](Graph& out, Node call, NodeId) -> std::optional<std::vector<NodeId>> {
    const bool convolves = call.op == Op::LibraryConv || call.op == Op::LibraryConvGradient;
    if (!convolves && call.op != Op::LibraryMatmul) return std::nullopt;
    if (!precision.always.contains(convolves ? Op::Conv : Op::Matmul) || !isTensor(out[call.operands[0]]))
      return std::nullopt;
    for (NodeId& operand : call.operands) operand = storedAs({&out, operand}, precision.dtype).id;
    return mapped(addTuple(out, std::move(call)), [](Value result) { return cast(result, DType::F32).id; });
  });
}

}  // namespace

Graph lowerPrecision(const Graph& network, const Precision& precision, const DeviceTraits& device) {
  if (precision.dtype == DType::F32) return network;
  const Graph graph = withNarrowCalls(network, precision);
  const std::vector<Cut> cuts = fuse(graph, device);
  const std::vector<bool> narrow = narrowResults(graph, precision);
  const std::vector<bool> whole = wantedWhole(graph, precision);
  return rewriteInformed(graph, [&](Graph& out, Node node, NodeId id) {
    const Op setting = node.op == Op::AttentionForward ? Op::Attention : node.op;
    const bool always = precision.always.contains(setting) && (isTensor(node) || node.isTuple());
    for (size_t i = 0; i < node.operands.size() && always; ++i) {
      if (isTensor(out[node.operands[i]]) && isRounded(node, i))
        node.operands[i] = rounded({&out, node.operands[i]}, precision.dtype).id;
    }
    Value result{&out, out.add(node)};
    const auto accumulator = precision.accumulators.find(node.op);
    if (narrow[id] && accumulator != precision.accumulators.end() && accumulator->second != DType::F32) {
      result = rounded(result, accumulator->second);
    }
    return narrow[id] && cuts[id] != Cut::None && !whole[id] ? rounded(result, precision.dtype).id : result.id;
  });
}

}  // namespace sol::ir
