// The gradient of a slice is its own gradient amid zeros, and that of a gather is a scatter into zeros. Adding many of
// those up would cost the whole tensor for each.
#include <algorithm>

#include "ir/library/arrays.h"
#include "ir/passes/gradients/pullbacks.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

// Fewer padded terms are added in one fused kernel.
constexpr size_t kFewestAccumulated = 4;

// Such a term only connects a tensor to the gradients, as the value that a write replaces is.
bool vanishes(const Graph& graph, NodeId id) {
  const Node& node = graph[id];
  if (node.family() == Family::View) return vanishes(graph, node.operands[0]);
  if (node.op == Op::Pad) return isZero(graph, node.operands[1]) && vanishes(graph, node.operands[0]);
  const bool isDecided = node.op == Op::Select && isZero(graph, node.operands[0]);
  return isZero(graph, isDecided ? node.operands[2] : id);
}

// A term that is zero outside `part`.
struct Piece {
  Value term;
  Value part;
  Shape starts;
};

// Whether a Pad node only adds zeros, and cuts nothing off.
bool surroundsWithZeros(const Graph& graph, const Node& node) {
  if (!padsWithZeros(graph, node)) return false;
  return std::ranges::none_of(axesBetween(0, node.type.rank()), [&](int axis) {
    const Size& before = PadView{node}.before(axis);
    return !provablyNonNegative(before) ||
           !provablyNonNegative(node.type.shape[axis] - before - graph[node.operands[0]].type.shape[axis]);
  });
}

Piece pieceOf(Value term) {
  Piece piece{term, term, Shape(term.rank())};
  while (surroundsWithZeros(*term.graph, piece.part.node())) {
    for (int axis = 0; axis < term.rank(); ++axis)
      piece.starts[axis] = piece.starts[axis] + PadView{piece.part.node()}.before(axis);
    piece.part.id = piece.part.node().operands[0];
  }
  return piece;
}

// Replaces padded pieces that fill `axis` exactly, as those of a split do, by one concatenation.
void joinPieces(std::vector<Value>& terms, int axis) {
  Graph& graph = *terms.front().graph;
  const Shape shape = terms.front().shape();
  std::multimap<Size, size_t> starting;
  for (size_t i = 0; i < terms.size(); ++i) {
    const Node& node = terms[i].node();
    if (!padsWithZeros(graph, node)) continue;
    Shape before(shape.size());
    Shape own = graph[node.operands[0]].type.shape;
    before[axis] = PadView{node}.before(axis);
    own[axis] = shape[axis];
    if (node.attributes == before && own == shape) starting.emplace(before[axis], i);
  }
  std::vector<bool> joined(terms.size());
  std::vector<Value> pieces;
  for (Size filled = 0; filled != shape[axis];) {
    const auto next = starting.lower_bound(filled);
    if (next == starting.end() || next->first != filled) return;
    pieces.push_back({&graph, terms[next->second].node().operands[0]});
    joined[next->second] = true;
    filled = filled + pieces.back().shape()[axis];
    starting.erase(next);
  }
  if (pieces.size() < 2) return;
  std::vector<Value> rest;
  for (size_t i = 0; i < terms.size(); ++i) {
    if (!joined[i]) rest.push_back(terms[i]);
  }
  rest.push_back(concat(pieces, axis));
  terms = std::move(rest);
}

}  // namespace

Value sumOf(std::vector<Value> terms) {
  Graph& graph = *terms.at(0).graph;
  const auto isIdle = [&](Value term) { return vanishes(graph, term.id); };
  if (!std::ranges::all_of(terms, isIdle)) std::erase_if(terms, isIdle);
  for (int axis = 0; axis < terms.front().rank(); ++axis) joinPieces(terms, axis);
  std::vector<Value> dense;
  std::vector<Piece> pieces;
  std::vector<Value> scatters;
  const std::vector<Piece> all = mapped(terms, pieceOf);
  const auto isPadded = [](const Piece& piece) { return piece.part.id != piece.term.id; };
  // A loop that reads what it has written adds one piece to a chain of updates in each step.
  const bool extendsChain = std::ranges::any_of(terms, [](Value term) { return term.node().op == Op::Update; });
  const bool accumulates =
      extendsChain || std::ranges::count_if(all, isPadded) >= static_cast<int64_t>(kFewestAccumulated);
  for (const Piece& piece : all) {
    const Node& node = piece.term.node();
    if (node.op == Op::ScatterSum && isZero(graph, node.operands[0])) {
      scatters.push_back(piece.term);
    } else if (accumulates && isPadded(piece)) {
      pieces.push_back(piece);
    } else {
      dense.push_back(piece.term);
    }
  }
  Value sum = dense.empty() ? constant(graph, terms.front().node().type, {}) : dense.front();
  for (size_t i = 1; i < dense.size(); ++i) sum = sum + dense[i];
  for (const auto& [term, part, starts] : pieces) sum = update(sum, sliceAt(sum, starts, part.shape()) + part, starts);
  for (const Value term : scatters) {
    Node scatter = term.node();
    scatter.operands[0] = sum.id;
    sum = {&graph, graph.add(std::move(scatter))};
  }
  return sum;
}

}  // namespace sol::ir
