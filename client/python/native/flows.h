#pragma once

#include <nanobind/nanobind.h>

namespace sol::python {

void bindFlows(nanobind::module_& module);

}  // namespace sol::python
