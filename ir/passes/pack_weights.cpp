// Prepacks frozen weights into blocks of output channels. The contraction reads the packed copy through a view with the
// weights' own shape, so its meaning does not change, and a device recognizes the blocks from the addresses.
#include "ir/library/arrays.h"
#include "ir/library/integers.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// Packs weights of [groups, features, channels, taps] as [groups, blocks, channels / together, taps, block, together],
// and returns a view of the copy in the original shape.
Value throughBlocks(Value weights, int block, int together) {
  const Shape shape = weights.shape();
  const Size blocks = ceilDiv(shape[1], block);
  if (shape[1] % block != 0) weights = padAxis(weights, 1, 0, blocks * block, number(weights, 0));
  const Size words = ceilDiv(shape[2], together);
  if (shape[2] % together != 0) weights = padAxis(weights, 2, 0, words * together, number(weights, 0));
  const Axes order{0, 1, 3, 5, 2, 4};
  const Value split = reshape(weights, {shape[0], blocks, block, words, together, shape[3]});
  const Value packed = make(Op::Pack, {permute(split, order)});
  const Value whole = reshape(permute(packed, inverse(order)), {shape[0], blocks * block, words * together, shape[3]});
  return sliceAt(whole, Shape(4), shape);
}

// Strips the widening cast, so that 16-bit weights are packed at 16 bits.
Value unwidened(Value x) {
  Node node = x.node();
  if (!isAlias(*x.graph, node)) return x;
  const Value source = unwidened({x.graph, node.operands.front()});
  if (node.op == Op::Cast) return source;
  node.operands.front() = source.id;
  node.type.dtype = source.dtype();
  return {x.graph, x.graph->add(std::move(node))};
}

// Filters usually have a batch norm folded into them, by foldScales() or by the model's exporter. Multiplying the
// second kind by 1 makes its packing kernel equal to that of the first, so the two share one compiled kernel.
Value scaled(Value filters) {
  if (filters.node().op != Op::Input || filters.dtype() != DType::F32) return filters;
  return filters * along(make(Op::Pack, {broadcast(number(filters, 1), {filters.shape()[0]})}), 0, filters.rank());
}

// `together` consecutive input channels share a lane.
Value packed(const Node& node, Value weights, int block, int together) {
  const Shape& shape = weights.shape();
  const Size channels = isConvolution(node.op) ? shape[1] : shape[0];
  if (together == 2 && channels % 2 != 0) together = 1;
  if (isMatmul(node.op)) {
    const Value blocks = throughBlocks(reshape(transpose(weights, 0, 1), {1, shape[1], channels, 1}), block, together);
    return transpose(reshape(blocks, {shape[1], channels}), 0, 1);
  }
  // With one filter in each group, the lanes run over the groups.
  const Size groups = node.op == Op::Conv && shape[0] == ConvView{node}.groups() ? 1 : ConvView{node}.groups();
  const Shape parts{groups, shape[0] / groups, channels, product(std::span(shape).subspan(2))};
  return reshape(throughBlocks(reshape(weights, parts), block, together), shape);
}

Value packedFloats(const Node& node, Value weights, const DeviceTraits& device) {
  const Graph& graph = *weights.graph;
  const bool inPairs = device.pairsBFloat && holdsBFloat(graph, node.operands[0]) && holdsBFloat(graph, weights.id);
  if (node.op == Op::Conv) weights = scaled(weights);
  // A depthwise filter is small, and read too often to be widened each time.
  if (node.op == Op::Matmul || weights.shape()[1] != 1) weights = unwidened(weights);
  return cast(packed(node, weights, device.channelBlock, inPairs ? 2 : 1), node.type.dtype);
}

}  // namespace

Graph packWeights(const Graph& graph, const std::set<int>& frozenInputs, const DeviceTraits& device, bool floats) {
  const std::vector<bool> frozen = frozenNodes(graph, frozenInputs);
  return rewriteInformed(graph, [&](Graph& out, Node node, NodeId id) {
    const bool hasFrozenWeights = (isConvolution(node.op) || isMatmul(node.op)) && frozen[graph[id].operands[1]];
    if (!hasFrozenWeights || frozen[id]) return out.add(node);
    Value weights{&out, node.operands[1]};
    if ((isMatmul(node.op) && weights.rank() > 2) || product(weights.shape()) == 0) return out.add(node);
    if (weights.dtype() == DType::I8) {
      weights = packed(node, weights, device.channelBlock, 4);
    } else if (floats && onlyConverts(out, weights.node())) {
      weights = converted(packed(node, {&out, weights.node().operands[0]}, device.channelBlock, 1));
    } else if (floats && !isDequantized(out, weights.id)) {
      weights = packedFloats(node, weights, device);
    }
    node.operands[1] = weights.id;
    return out.add(std::move(node));
  });
}

}  // namespace sol::ir
