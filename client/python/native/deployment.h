#pragma once

#include <nanobind/nanobind.h>

namespace sol::python {

void bindDeployment(nanobind::module_& module);

}  // namespace sol::python
