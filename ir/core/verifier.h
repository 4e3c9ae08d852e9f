#pragma once

#include "ir/core/graph.h"

namespace sol::ir {

inline constexpr int kMaxRank = 16;

// A node with its operands' types, as an operator's inference sees it.
class Signature {
 public:
  Signature(const Graph& graph, const Node& node) : graph(graph), node(node) {}

  int operands() const { return static_cast<int>(node.operands.size()); }
  const Type& type(size_t operand) const { return graph[node.operands[operand]].type; }
  const Shape& shape(size_t operand) const { return type(operand).shape; }
  // The first operand's rank.
  int rank() const { return type(0).rank(); }
  // The node's own shape, which must have that rank.
  const Shape& declared() const;
  // The attributes, which must be increasing axes of a tensor of that rank.
  Axes axes(int rank) const;
  // The first operand's dtype, which the others must share. The last `coordinates` of them must be i64 instead.
  DType dtype(int coordinates = 0) const;

  // Fails with the operator's name, the complaint, and the operands' types.
  void require(bool holds, std::string_view complaint) const;
  void requireAttributes(int count) const {
    require(std::ssize(node.attributes) == count, "wrong number of attributes");
  }

  const Graph& graph;
  const Node& node;
};

// The type that a node's operands and attributes give it. What they leave open is taken from `node.type`.
// Fails, naming the operator and its operands' types, if they do not fit.
Type inferType(const Graph& graph, const Node& node);

// The types of a tuple's results.
std::vector<Type> inferResults(const Graph& graph, const Node& node);

void verifyNode(const Graph& graph, const Node& node);

// What a whole network needs beyond well-typed nodes: each of its symbols is a dimension of some input, and an output
// that may share an input's memory has that input's type and layout.
void verifyNetwork(const Graph& graph);

}  // namespace sol::ir
