#pragma once

#include <nanobind/nanobind.h>

#include "client/executable.h"

namespace sol::python {

// DLPack's number for a kind of device, and an index, or -1 for any.
using Place = std::pair<int32_t, int32_t>;
inline constexpr Place kHost{1, 0};

struct PlacedTensor {
  client::TensorView view;
  Place place;
};

// A view that lasts while the tensor is alive and unchanged. Nothing for a tensor that is in another place, or whose
// dtype SOL lacks.
std::optional<client::TensorView> viewTensor(nanobind::handle tensor, Place place = kHost);

// Makes a plan's outputs with a function of the framework's, which takes a shape, strides and a dtype.
struct Allocator {
  nanobind::object operator()(const client::Layout& layout) const;

  nanobind::callable empty;
  nanobind::tuple dtypes;  // The framework's, by SOL's numbers.
};

}  // namespace sol::python
