#include <algorithm>

#include "ir/library/arrays.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

bool isZero(const Graph& graph, NodeId id) { return graph[id].op == Op::Constant && graph[id].value == Scalar(); }

// Replaces padded pieces that fill `axis` exactly, as those of a split do, by one concatenation.
void joinPieces(std::vector<Value>& terms, int axis) {
  Graph& graph = *terms.front().graph;
  const Shape shape = terms.front().shape();
  std::vector<Value> rest = terms;
  std::vector<Value> pieces;
  for (Size filled = 0; filled != shape[axis];) {
    const auto next = std::ranges::find_if(rest, [&](Value term) {
      const Node& node = term.node();
      if (node.op != Op::Pad || !isZero(graph, node.operands[1])) return false;
      Shape before(shape.size());
      Shape own = graph[node.operands[0]].type.shape;
      before[axis] = filled;
      own[axis] = shape[axis];
      return node.attributes == before && own == shape;
    });
    if (next == rest.end()) return;
    pieces.push_back({&graph, next->node().operands[0]});
    filled = filled + pieces.back().shape()[axis];
    rest.erase(next);
  }
  if (pieces.size() < 2) return;
  rest.push_back(concat(pieces, axis));
  terms = std::move(rest);
}

}  // namespace

Value sumOf(std::vector<Value> terms) {
  Graph& graph = *terms.at(0).graph;
  for (int axis = 0; axis < terms.front().rank(); ++axis) joinPieces(terms, axis);
  const auto fillsZeros = [&](Value term) {
    return term.node().op == Op::ScatterSum && isZero(graph, term.node().operands[0]);
  };
  std::ranges::stable_partition(terms, std::not_fn(fillsZeros));
  Value sum = terms.front();
  for (const Value term : std::span(terms).subspan(1)) {
    if (!fillsZeros(term)) {
      sum = sum + term;
      continue;
    }
    Node scatter = term.node();
    scatter.operands[0] = sum.id;
    sum = {&graph, graph.add(std::move(scatter))};
  }
  return sum;
}

}  // namespace sol::ir
