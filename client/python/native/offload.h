#pragma once

#include <nanobind/nanobind.h>

namespace sol::python {

// After bindExecutable().
void bindOffload(nanobind::module_& module);

}  // namespace sol::python
