#pragma once

#include "ir/graph.h"

namespace sol::ir {

inline constexpr int kMaxRank = 16;

// The type that a node's operands and attributes give it. What they leave open is taken from `node.type`.
// Fails, naming the operator and its operands' types, if they do not fit.
Type inferType(const Graph& graph, const Node& node);

void verifyNode(const Graph& graph, const Node& node);

// What a whole network needs beyond well-typed nodes: each of its symbols is a dimension of some input.
void verifyNetwork(const Graph& graph);

}  // namespace sol::ir
