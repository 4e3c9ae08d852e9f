#include "client/program/fallbacks.h"

#include <algorithm>

#include "sdk/error.h"

namespace sol::program {
namespace {

void addNodes(const Node::Block& block, std::vector<const Node*>& nodes) {
  for (const Node& node : block.nodes) {
    nodes.push_back(&node);
    for (const Node::Block& inner : node.blocks) addNodes(inner, nodes);
  }
}

std::vector<const Node*> allNodes(const Program& program) {
  std::vector<const Node*> nodes;
  addNodes(program.main, nodes);
  return nodes;
}

// Returns how many nodes it has changed.
size_t fallBack(Node::Block& block, const std::set<int>& numbers) {
  // The node that counts an operator's results has that operator's number, and the runtime needs no count.
  std::erase_if(block.nodes, [&](const Node& node) { return node.counting && numbers.contains(node.number); });
  size_t changed = 0;
  for (Node& node : block.nodes) {
    for (Node::Block& inner : node.blocks) changed += fallBack(inner, numbers);
    if (node.isFallback || !numbers.contains(node.number)) continue;
    node.fallBack();
    ++changed;
  }
  return changed;
}

// A size that an operand has on the same axis is taken to be that one, so that a variable batch stays variable. Any
// other becomes variable when it is seen to change.
void inheritLabels(Array& result, std::span<const Array> operands) {
  std::vector<Label> labels(result.shape.size(), kSteady);
  for (const Array& x : operands) {
    for (size_t axis = 0; axis < std::min(labels.size(), x.shape.size()); ++axis) {
      if (labels[axis] == kSteady && x.shape[axis] == result.shape[axis]) labels[axis] = x.label(axis);
    }
  }
  result.labels = std::make_shared<const std::vector<Label>>(std::move(labels));
}

}  // namespace

std::vector<Fallback> fallbacksOf(const Program& program) {
  std::map<int, int> positions;
  for (const Stored& stored : program.stored) positions.emplace(stored.id, positions.size());
  std::vector<Fallback> found;
  for (const Node* node : allNodes(program)) {
    if (!node->isFallback || !node->source) continue;
    Fallback& fallback = found.emplace_back(Fallback{node->number, node->op, node->name, node->source->json});
    for (const int id : node->read) fallback.stored.push_back(positions.contains(id) ? positions[id] : -1);
    for (const int id : node->out) fallback.used.push_back(id >= 0);
  }
  return found;
}

std::shared_ptr<Program> withFallbacks(const Program& program, const std::vector<int>& numbers) {
  std::shared_ptr<Program> copy = program.copy();
  if (fallBack(copy->main, {numbers.begin(), numbers.end()}) == 0)
    fail(SOL_UNSUPPORTED, "the nodes that SOL refuses cannot run in another runtime");
  return copy;
}

std::vector<int> nodesLike(const Program& program, int number) {
  const std::vector<const Node*> nodes = allNodes(program);
  const auto model = std::ranges::find(nodes, number, &Node::number);
  if (model == nodes.end()) return {};
  const auto traitsOf = [](const Node* node) { return std::tie(node->op, node->version, node->attributes); };
  std::vector<int> numbers;
  for (const Node* node : nodes) {
    if (traitsOf(node) == traitsOf(*model)) numbers.push_back(node->number);
  }
  return numbers;
}

std::vector<Value> runFallback(const Node& node, const std::vector<Value>& operands, const Planner& planner) {
  if (!planner.fallback) fail(SOL_UNSUPPORTED, "{:.80} needs its framework's runtime", node.op);
  std::vector<Array> given;
  for (const Value& operand : operands) {
    if (std::holds_alternative<List>(operand)) fail(SOL_UNSUPPORTED, "SOL lacks {:.80}, which takes a list", node.op);
    if (const auto* const x = std::get_if<Array>(&operand)) given.push_back(*x);
  }
  std::vector<Array> made = planner.fallback(node, given);
  if (std::ranges::count_if(node.out, [](int id) { return id >= 0; }) != std::ssize(made))
    fail(SOL_INTERNAL, "the fallback has returned {} results", made.size());
  const bool wantsGradients = std::ranges::any_of(given, [](const Array& x) { return x.variable != 0; });
  if (wantsGradients && std::ranges::any_of(made, isFloat, &Array::dtype))
    fail(SOL_UNSUPPORTED, "{:.80} runs as a fallback, and gradients cannot pass through one", node.op);
  std::vector<Value> results(node.out.size());
  for (size_t i = 0, next = 0; i < results.size(); ++i) {
    if (node.out[i] < 0) continue;
    inheritLabels(made[next], given);
    results[i] = std::move(made[next++]);
  }
  return results;
}

}  // namespace sol::program
