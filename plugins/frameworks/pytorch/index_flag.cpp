#include "plugins/frameworks/pytorch/index_flag.h"

#include <cmath>

#include "ir/library/arrays.h"

namespace sol::pytorch {
namespace {

using ir::Family;
using ir::Node;
using ir::NodeId;
using ir::Op;
using ir::Value;

// Without gradients, the NaN goes into a library's operand, so that its result needs no pass of its own.
Value poisoned(Value flag, Value x, bool tracked) {
  Node node = x.node();
  const bool isCalled = node.op == Op::Result && (*x.graph)[node.operands[0]].op == Op::LibraryMatmul;
  const bool converts = node.op == Op::Cast && isFloat((*x.graph)[node.operands[0]].type.dtype);
  const bool passesOn = node.family() == Family::View || converts || isCalled || node.op == Op::LibraryMatmul;
  if (tracked || !passesOn) return select(flag, x, NAN);
  node.operands[0] = poisoned(flag, {x.graph, node.operands[0]}, tracked).id;
  return {x.graph, x.graph->add(std::move(node))};
}

}  // namespace

Value heeding(Value flag, Value before, Value after) {
  Node node = after.node();
  if (node.op == Op::CustomGradient)
    return customGradient(heeding(flag, before, {after.graph, node.operands[0]}), {after.graph, node.operands[1]});
  if (node.op == Op::Reshape) {  // So that the choice can join the kernel that computes the value.
    const Value computed{after.graph, node.operands[0]};
    return reshape(select(flag, computed, reshape(before, computed.shape())), after.shape());
  }
  const bool writesPart = (node.op == Op::Update || node.op == Op::ScatterSet) && node.operands[0] == before.id;
  if (!writesPart) return select(flag, after, before);
  const std::vector<Value> in = ir::mapped(node.operands, [&](NodeId id) { return Value{after.graph, id}; });
  const Value old = node.op == Op::Update ? sliceAt(before, ir::UpdateView{node}.starts(), in[1].shape())
                                          : gather(before, {in.begin() + 2, in.end()});
  node.operands[1] = select(flag, in[1], old).id;
  return {after.graph, after.graph->add(std::move(node))};
}

void poison(Value flag, std::vector<Value>& results, const std::vector<bool>& exempt, bool tracked) {
  const ir::Graph& graph = *flag.graph;
  std::vector<bool> isLive(graph.size());
  std::vector<bool> isUsed(graph.size());
  for (const Value result : results) isLive[result.id] = true;
  for (NodeId id = graph.size() - 1; id >= 0; --id) {
    if (!isLive[id]) continue;
    for (const NodeId operand : graph[id].operands) isLive[operand] = isUsed[operand] = true;
  }
  for (size_t i = 0; i < results.size(); ++i) {
    if (exempt[i] || isUsed[results[i].id]) continue;
    if (const DType dtype = results[i].dtype(); isFloat(dtype)) {
      results[i] = poisoned(flag, results[i], tracked);
    } else if (isSigned(dtype)) {
      results[i] = select(flag, results[i], constant(*flag.graph, {dtype, {}}, identityOf(Op::Max, dtype)));
    }
  }
}

}  // namespace sol::pytorch
