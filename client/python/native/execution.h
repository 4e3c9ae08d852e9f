#pragma once

#include <nanobind/nanobind.h>

namespace sol::python {

// Executable, and the Pass that takes one call through its forward and backward stages.
void bindExecutable(nanobind::module_& module);

}  // namespace sol::python
