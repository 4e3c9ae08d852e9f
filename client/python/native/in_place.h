#pragma once

#include <nanobind/nanobind.h>

namespace sol::python {

void bindInPlace(nanobind::module_& module);

}  // namespace sol::python
