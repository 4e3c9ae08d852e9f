#pragma once

#include "ir/core/graph.h"

namespace sol::frontend {

// Rewrites a channels-last (NHWC) network to keep images as [batch, channel, ...] from one convolution or pool to the
// next, and folds zero padding into the convolutions. It then fuses into the same kernels as a channels-first one. The
// layout in memory is chosen later.
ir::Graph withChannelsFirst(const ir::Graph& graph);

}  // namespace sol::frontend
