// On a GPU, the host does not wait to learn whether an index is in range. The graph takes a flag that says whether all
// indices so far have been, and returns it brought up to date. Once it is false, a run changes nothing that lasts, and
// its results are NaN with gradients of 0, or the lowest integer.
#pragma once

#include "ir/core/value.h"

namespace sol::pytorch {

// `after` if the flag holds, and otherwise `before`. A write to a part of a tensor stays one.
ir::Value heeding(ir::Value flag, ir::Value before, ir::Value after);

// Makes NaN of those of the results that the graph does not go on to use, unless the flag holds. `results` are all that
// the graph returns, and the ones that are `exempt` stay as they are.
void poison(ir::Value flag, std::vector<ir::Value>& results, const std::vector<bool>& exempt, bool tracked);

}  // namespace sol::pytorch
