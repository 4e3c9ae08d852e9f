// Reads tensors through libtorch's stable C interface, for PyTorch before 2.10, which has no DLPack exchange table.
#pragma once

#include "client/python/native/tensors.h"

namespace sol::python {

// Nothing for a tensor that is not a plain strided one, or whose dtype or device SOL lacks.
std::optional<PlacedTensor> readThroughLibtorch(nanobind::handle tensor);

}  // namespace sol::python
