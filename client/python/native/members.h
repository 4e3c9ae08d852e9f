#pragma once

#include <nanobind/nanobind.h>

namespace sol::python {

// setattr() on a class, or delattr() for None, that leaves the class and its subclasses no more a sequence than they
// were. Plain setattr() of __getitem__ makes it one for good, and torch.tensor() then takes a scalar tensor for a list.
void setMember(const nanobind::type_object& type, const nanobind::str& name, nanobind::handle value);

}  // namespace sol::python
