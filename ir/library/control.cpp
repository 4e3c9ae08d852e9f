#include "ir/library/control.h"

#include <algorithm>

namespace sol::ir {
namespace {

std::vector<NodeId> idsOf(std::initializer_list<Values> lists) {
  std::vector<NodeId> ids;
  for (const Values& list : lists) std::ranges::transform(list, std::back_inserter(ids), &Value::id);
  return ids;
}

// A copy of a finished region that takes all of these arguments, of which it has captured some.
std::shared_ptr<const Graph> taking(const Values& all, Region& region, const Values& outputs) {
  Region wider;
  for (const Value argument : all) wider.argumentFor(argument);
  const auto own = mapped(region.arguments(), [&](Value argument) { return wider.argumentFor(argument).id; });
  const std::shared_ptr<const Graph> narrow = region.finish(outputs);
  for (const Size& size : narrow->assumptions()) wider.graph().assume(size);
  const auto inside = [&](NodeId id) { return Value{&wider.graph(), id}; };
  return wider.finish(mapped(inlineRegion(wider.graph(), *narrow, own), inside));
}

}  // namespace

Value Region::capture(Value outside) {
  Node node = outside.node();
  const bool isFree = node.family() == Family::View || (node.family() == Family::Leaf && node.op != Op::Input);
  if (!isFree) return argumentFor(outside);
  for (NodeId& operand : node.operands) operand = capture({outside.graph, operand}).id;
  node.checkpoint = 0;
  return {graph_.get(), graph_->add(std::move(node))};
}

Value Region::argumentFor(Value outside) {
  if (const auto found = captured_.find(outside.id); found != captured_.end()) return found->second;
  arguments_.push_back(outside);
  return captured_[outside.id] = addInput(outside.node().type);
}

std::shared_ptr<const Graph> Region::finish(const Values& outputs) {
  for (const Value output : outputs) graph_->addOutput(output.id, axesBetween(0, output.rank()));
  return graph_;
}

Type rowOf(const Type& sequence) {
  if (sequence.rank() == 0) fail(SOL_INVALID, "a scalar has no rows");
  return {sequence.dtype, {sequence.shape.begin() + 1, sequence.shape.end()}};
}

Values addScan(Graph& graph, const Size& steps, const Values& states, const Values& sequences, bool reverses,
               Region& body, const Values& outputs) {
  Node node{Op::Scan,
            idsOf({states, sequences, body.arguments()}),
            {steps, std::ssize(states), std::ssize(sequences), reverses ? 1 : 0}};
  if (node.operands.empty()) node.operands.push_back(extent(graph, steps).id);  // A node needs an operand.
  if (body.graph().inputs().empty()) body.addInput({DType::I64, {}});
  node.regions = {body.finish(outputs)};
  return addTuple(graph, std::move(node));
}

Values addWhile(Value condition, const Values& states, Region& body, const Values& outputs) {
  Node node{Op::While, idsOf({{condition}, states, body.arguments()}), {std::ssize(states)}};
  node.regions = {body.finish(outputs)};
  return addTuple(*condition.graph, std::move(node));
}

Values addIf(Value condition, Region& then, const Values& thenOutputs, Region& otherwise, const Values& otherOutputs) {
  for (const Value argument : otherwise.arguments()) then.argumentFor(argument);
  Node node{Op::If, idsOf({{condition}, then.arguments()})};
  node.regions = {then.finish(thenOutputs), taking(then.arguments(), otherwise, otherOutputs)};
  return addTuple(*condition.graph, std::move(node));
}

Values scan(const Values& states, const Values& sequences, bool reverses, const ScanBody& step) {
  Region body;
  const Values own = mapped(states, [&](Value state) { return body.addInput(state.node().type); });
  const Values rows = mapped(sequences, [&](Value sequence) { return body.addInput(rowOf(sequence.node().type)); });
  const Value first = sequences.at(0);
  return addScan(*first.graph, first.shape().front(), states, sequences, reverses, body, step(body, own, rows));
}

}  // namespace sol::ir
