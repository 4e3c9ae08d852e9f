// Turns PyTorch's forms of indexing into coordinates, for reading and for writing.
#pragma once

#include "plugins/frameworks/pytorch/call.h"

namespace sol::pytorch {

// x[a, :, b], from the argument "indices".
std::vector<Value> listCoordinates(Call& c, const Shape& shape);
// As in torch.gather, from the arguments "dim" and "index".
std::vector<Value> elementCoordinates(Call& c, const Shape& shape);
// As in torch.index_select, from the same.
std::vector<Value> sliceCoordinates(Call& c, const Shape& shape, bool wraps);

inline Value atLeastVector(Value x) { return x.rank() == 0 ? withAxis(x, 0) : x; }

}  // namespace sol::pytorch
