// Prepacks frozen weights into blocks of output channels. The contraction reads the packed copy through a view with the
// weights' own shape, so its meaning does not change, and a device recognizes the blocks from the addresses.
#include "ir/library/arrays.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// Packs weights of [groups, features, channels, taps] as [groups, blocks, channels / together, taps, block, together],
// and returns a view of the copy in the original shape.
Value throughBlocks(Value weights, int block, int together) {
  const Shape shape = weights.shape();
  const Size blocks = ceilDiv(shape[1], block);
  if (shape[1] % block != 0) weights = padAxis(weights, 1, 0, blocks * block, number(weights, 0));
  const Axes order{0, 1, 3, 5, 2, 4};
  const Value split = reshape(weights, {shape[0], blocks, block, shape[2] / together, together, shape[3]});
  const Value packed = make(Op::Pack, {permute(split, order)});
  return slice(reshape(permute(packed, inverse(order)), {shape[0], blocks * block, shape[2], shape[3]}), 1, 0,
               shape[1]);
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

Value packed(const Node& node, Value weights, int block, bool inPairs) {
  const Shape& shape = weights.shape();
  const Size channels = node.op == Op::Conv ? shape[1] : shape[0];
  const int together = inPairs && channels % 2 == 0 ? 2 : 1;
  if (node.op == Op::Matmul) {
    const Value blocks = throughBlocks(reshape(transpose(weights, 0, 1), {1, shape[1], channels, 1}), block, together);
    return transpose(reshape(blocks, {shape[1], channels}), 0, 1);
  }
  // With one filter in each group, the lanes run over the groups.
  const Size groups = shape[0] == ConvView{node}.groups() ? 1 : ConvView{node}.groups();
  const Shape parts{groups, shape[0] / groups, channels, product(std::span(shape).subspan(2))};
  return reshape(throughBlocks(reshape(weights, parts), block, together), shape);
}

}  // namespace

Graph packWeights(const Graph& graph, const std::set<int>& frozenInputs, const DeviceTraits& device) {
  const std::vector<bool> frozen = frozenNodes(graph, frozenInputs);
  return rewriteInformed(graph, [&](Graph& out, Node node, NodeId id) {
    const bool hasFrozenWeights = (node.op == Op::Conv || node.op == Op::Matmul) && frozen[graph[id].operands[1]];
    if (!hasFrozenWeights || frozen[id]) return out.add(node);
    const Shape& shape = out[node.operands[1]].type.shape;
    if ((node.op == Op::Matmul && shape.size() > 2) || product(shape) == 0) return out.add(node);
    const bool inPairs = device.pairsBFloat && holdsBFloat(out, node.operands[0]) && holdsBFloat(out, node.operands[1]);
    Value weights{&out, node.operands[1]};
    if (node.op == Op::Conv) weights = scaled(weights);
    // A depthwise filter is small, and read too often to be widened each time.
    if (node.op == Op::Matmul || shape[1] != 1) weights = unwidened(weights);
    node.operands[1] = cast(packed(node, weights, device.channelBlock, inPairs), node.type.dtype).id;
    return out.add(std::move(node));
  });
}

}  // namespace sol::ir
