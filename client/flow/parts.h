// Parts of a flow, in which to look for the first node at which it differs from another runtime. A cut is a position
// among the nodes of the main block.
#pragma once

#include "client/flow/flow.h"

namespace sol::flow {

// The names of the values that are made before the cut, and used or yielded after it. Nothing if one has no name.
std::optional<std::vector<std::string>> namesAcross(const Flow& flow, size_t cut);

// It takes the flow's inputs and then the values across the first cut, which have these dtypes. It yields those across
// the second.
std::shared_ptr<Flow> partOf(const Flow& flow, size_t from, size_t to, const std::vector<DType>& dtypes);

}  // namespace sol::flow
