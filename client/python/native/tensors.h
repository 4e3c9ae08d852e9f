#pragma once

#include <nanobind/nanobind.h>

#include "client/executable.h"

namespace sol::python {

// A view that lasts while the tensor is alive and unchanged. Nothing for a tensor that is not in the host's memory, or
// whose dtype SOL lacks.
std::optional<client::TensorView> viewTensor(nanobind::handle tensor);

}  // namespace sol::python
