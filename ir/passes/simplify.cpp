#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// x op constant is x. For floats, x + 0 is not here: it turns -0 into 0.
struct Neutral {
  Op op;
  double constant;
  bool commutes;
  bool holdsForFloats;
};

constexpr auto kNeutrals = std::to_array<Neutral>({
    {Op::Add, 0, true, false},
    {Op::Sub, 0, false, true},
    {Op::Mul, 1, true, true},
    {Op::Div, 1, false, true},
    {Op::And, -1, true, false},
    {Op::Or, 0, true, false},
    {Op::Xor, 0, true, false},
});

std::optional<NodeId> dropNeutralOperand(Graph& graph, const Node& node) {
  for (const Neutral& neutral : kNeutrals) {
    if (neutral.op != node.op || (isFloat(node.type.dtype) && !neutral.holdsForFloats)) continue;
    for (int side = neutral.commutes ? 0 : 1; side < 2; ++side) {
      const Node& operand = graph[node.operands[side]];
      if (operand.op == Op::Constant && operand.value == Scalar::ofReal(node.type.dtype, neutral.constant)) {
        return node.operands[1 - side];
      }
    }
  }
  return std::nullopt;
}

std::optional<NodeId> dropIdentity(Graph& graph, const Node& node) {
  const bool typeTellsAll = node.op == Op::Cast || node.op == Op::Reshape || node.op == Op::Broadcast ||
                            node.op == Op::Concat ||
                            (node.family() == Family::Reduction && !infoOf(node.op).isComposite());
  const bool padsNothing = node.op == Op::Pad && node.attributes == Shape(node.attributes.size());
  if ((typeTellsAll || padsNothing) && graph[node.operands[0]].type == node.type) return node.operands[0];
  return std::nullopt;
}

std::optional<NodeId> mergeRepeats(Graph& graph, const Node& node) {
  if (node.operands.size() != 1 || graph[node.operands[0]].op != node.op) return std::nullopt;
  const Node& inner = graph[node.operands[0]];
  const Value source{&graph, inner.operands[0]};
  switch (node.op) {
    case Op::Cast: {
      const bool roundTrip =
          source.dtype() == node.type.dtype && isHalf(source.dtype()) && inner.type.dtype == DType::F32;
      return roundTrip ? std::optional(source.id) : std::nullopt;
    }
    case Op::Neg:
    case Op::Not: return source.id;
    case Op::Reshape: return reshape(source, node.type.shape).id;
    case Op::Broadcast: return broadcast(source, node.type.shape).id;
    case Op::Permute: return permute(source, axesOf(pick(inner.attributes, axesOf(node)))).id;
    case Op::Slice: {
      const int rank = source.rank();
      Shape attributes = node.attributes;
      for (int axis = 0; axis < rank; ++axis) {
        const int64_t step = SliceView{inner}.step(axis);
        attributes[axis] = SliceView{inner}.start(axis) + attributes[axis] * step;
        attributes[rank + axis] = attributes[rank + axis] * step;
      }
      return make(Op::Slice, {source}, attributes, node.type.shape).id;
    }
    default: return std::nullopt;
  }
}

std::optional<NodeId> decideSelection(Graph& graph, const Node& node) {
  if (node.op != Op::Select) return std::nullopt;
  if (node.operands[1] == node.operands[2]) return node.operands[1];
  const Node& condition = graph[node.operands[0]];
  if (condition.op == Op::Constant) return node.operands[condition.value.integer != 0 ? 1 : 2];
  return std::nullopt;
}

// Whether the node is the slice of `base` with that shape at `starts`.
bool isSliceAt(const Node& node, NodeId base, const Shape& starts) {
  Shape attributes = starts;
  attributes.resize(2 * starts.size(), 1);
  return node.op == Op::Slice && node.operands.front() == base && node.attributes == attributes;
}

// Reading back what has just been written gives the part, and writing back what has just been read changes nothing.
std::optional<NodeId> skipUpdate(Graph& graph, const Node& node) {
  if (node.op == Op::Update) {
    const UpdateView update{node};
    if (isSliceAt(graph[update.part()], update.base(), update.starts())) return update.base();
  }
  if (node.op != Op::Slice || graph[node.operands.front()].op != Op::Update) return std::nullopt;
  const UpdateView update{graph[node.operands.front()]};
  const bool readsPart =
      isSliceAt(node, node.operands.front(), update.starts()) && graph[update.part()].type == node.type;
  return readsPart ? std::optional(update.part()) : std::nullopt;
}

}  // namespace

Graph simplify(const Graph& graph) {
  return rewrite(graph, [](Graph& out, Node node) {
    for (const auto attempt : {dropNeutralOperand, dropIdentity, mergeRepeats, decideSelection, skipUpdate}) {
      if (const std::optional<NodeId> result = attempt(out, node)) return *result;
    }
    return out.add(std::move(node));
  });
}

}  // namespace sol::ir
