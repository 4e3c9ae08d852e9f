// Reads a framework's tensors.
#pragma once

#include <nanobind/nanobind.h>

#include <optional>

#include "runtime/executor/sizes.h"
#include "sdk/dtype.h"
#include "sdk/error.h"

namespace sol::python {

// DLPack's number for a kind of device, and an index, or -1 for any.
using DlpackDevice = std::pair<int32_t, int32_t>;
inline constexpr DlpackDevice kHost{1, 0};

struct PlacedTensor {
  SolView view;
  DlpackDevice device;
};

bool hasNoElements(const SolView& tensor);

// A view that lasts while the tensor is alive and unchanged. Nothing for a tensor that is on another device, or whose
// dtype SOL lacks.
std::optional<SolView> viewTensor(nanobind::handle tensor, DlpackDevice device = kHost);

// Reads a tensor through libtorch's stable C interface, for PyTorch before 2.10, which has no DLPack exchange table.
// Nothing for a tensor that is not a plain strided one, or whose dtype or device SOL lacks.
std::optional<PlacedTensor> readThroughLibtorch(nanobind::handle tensor);

}  // namespace sol::python
