// A code cannot stand for NaN. So a run of convolutions with static scales notes which samples are not finite where
// floats enter it, and spoils those again where floats leave it.
#pragma once

#include <functional>
#include <map>
#include <set>

#include "ir/core/graph.h"

namespace sol::ir {

using NodeTest = std::function<bool(NodeId)>;

// For each such convolution whose result leaves as floats, the tensors that have entered before it. They have its
// samples along their first axis.
std::map<NodeId, std::set<NodeId>> entriesBehindExits(const Graph& graph, const std::vector<bool>& frozen,
                                                      const NodeTest& isStatic, const NodeTest& staysInBytes);

}  // namespace sol::ir
