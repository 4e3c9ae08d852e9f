#pragma once

#include "ir/graph.h"

namespace sol::frontend {

// Keeps pictures as [batch, channel, ...] from one convolution or pool to the next, and moves zeros around them into
// the convolution. A network that is written with its channels last then fuses like any other, into the same kernels.
// Its layout in memory is a later choice.
ir::Graph withChannelsFirst(const ir::Graph& graph);

}  // namespace sol::frontend
