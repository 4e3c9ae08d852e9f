#include "ir/core/verifier.h"
#include "ir/core/size_table.h"

#include <algorithm>

namespace sol::ir {
namespace {

void requireDomain(const Signature& s, const OpInfo& info) {
  const DType dtype = s.type(0).dtype;
  s.require(info.domain != Domain::Float || isFloat(dtype), "needs floating point");
  s.require(info.domain != Domain::Bits || !isFloat(dtype), "needs integers or booleans");
  s.require(info.domain != Domain::Number || dtype != DType::Bool, "needs numbers");
  s.require(info.domain != Domain::Integer || (!isFloat(dtype) && dtype != DType::Bool), "needs integers");
  s.require(!isHalf(dtype) || info.takesHalves, "16-bit floats must be widened first");
}

void requireBound(const Graph& graph, const std::set<int>& bound) {
  const auto require = [&](const Size& size) {
    for (const int symbol : size.symbols()) {
      if (!bound.contains(symbol)) fail(SOL_INVALID, "#{} is not a dimension of any input", symbol);
    }
  };
  std::ranges::for_each(graph.assumptions(), require);
  for (NodeId id = 0; id < graph.size(); ++id) {
    std::ranges::for_each(graph[id].attributes, require);
    std::ranges::for_each(graph[id].type.shape, require);
    for (const auto& region : graph[id].regions) requireBound(*region, bound);
  }
}

}  // namespace

void Signature::require(bool holds, std::string_view complaint) const {
  if (holds) return;
  const auto types = mapped(node.operands, [&](NodeId operand) { return graph[operand].type.text(); });
  fail(SOL_INVALID, "{}: {} (operands {}; attributes {})", infoOf(node.op).name, complaint, fmt::join(types, ", "),
       textOf(node.attributes));
}

const Shape& Signature::declared() const {
  require(node.type.rank() == rank(), "the result must have the operand's rank");
  return node.type.shape;
}

Axes Signature::axes(int rank) const {
  Axes axes = axesOf(node.attributes);
  require(std::ranges::adjacent_find(axes, std::greater_equal<>()) == axes.end(), "the axes must increase");
  require(axes.empty() || (axes.front() >= 0 && axes.back() < rank), "an axis is out of range");
  return axes;
}

DType Signature::dtype(int coordinates) const {
  for (int i = 1; i < operands(); ++i) {
    const DType wanted = i < operands() - coordinates ? type(0).dtype : DType::I64;
    require(type(i).dtype == wanted, "an operand has the wrong dtype");
  }
  return type(0).dtype;
}

Type inferType(const Graph& graph, const Node& node) {
  const Signature signature(graph, node);
  const OpInfo& info = infoOf(node.op);
  const int count = signature.operands();
  signature.require(info.operands < 0 ? count > 0 : count == info.operands, "wrong number of operands");
  signature.require(node.regions.empty() || info.family == Family::Control, "wrong number of regions");
  if (count > 0) requireDomain(signature, info);
  for (const NodeId operand : node.operands)
    signature.require(graph[operand].isTuple() == (node.op == Op::Result),
                      "only a tuple has results, and nothing else");
  if (!node.isTuple()) return info.infer(signature);
  info.inferTuple(signature);
  return {DType::Bool, {0}};
}

std::vector<Type> inferResults(const Graph& graph, const Node& node) {
  return infoOf(node.op).inferTuple(Signature(graph, node));
}

void verifyNode(const Graph& graph, const Node& node) {
  const std::string_view name = infoOf(node.op).name;
  if (node.type.rank() > kMaxRank) fail(SOL_UNSUPPORTED, "{}: a tensor may have {} dimensions at most", name, kMaxRank);
  if (std::ranges::any_of(node.type.shape, [](const Size& size) { return provablyLess(size, 0); })) {
    fail(SOL_INVALID, "{}: {} has a negative size", name, node.type.text());
  }
  if (const Type inferred = inferType(graph, node); inferred != node.type) {
    fail(SOL_INVALID, "{}: yields {}, not {}", name, inferred.text(), node.type.text());
  }
}

void verifyNetwork(const Graph& graph) {
  std::set<int> bound;
  for (const Port& port : graph.inputs()) {
    for (const Size& size : graph[port.node].type.shape) {
      if (const auto binding = bindingBy(size)) bound.insert(binding->symbol);
    }
  }
  requireBound(graph, bound);
  std::set<int> shared;
  for (const Port& input : graph.inputs()) {
    if (input.alias < 0) continue;
    const Port* output = input.alias < std::ssize(graph.outputs()) ? &graph.outputs()[input.alias] : nullptr;
    const bool fits = output != nullptr && graph[output->node].type == graph[input.node].type &&
                      output->order == input.order && shared.insert(input.alias).second;
    if (!fits) fail(SOL_INVALID, "output {} cannot share the memory of %{}", input.alias, input.node);
  }
}

}  // namespace sol::ir
