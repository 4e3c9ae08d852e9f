#include "client/python/native/bindings.h"

namespace sol::python {
namespace {

namespace nb = nanobind;

PySequenceMethods& slotsOf(nb::handle type) { return *reinterpret_cast<PyTypeObject*>(type.ptr())->tp_as_sequence; }

void restoreSlots(nb::handle type, nb::handle root, const PySequenceMethods& saved) {
  const auto inherits = [&](const char* name) {
    return nb::getattr(type, name, nb::none()).is(nb::getattr(root, name, nb::none()));
  };
  if (inherits("__getitem__")) slotsOf(type).sq_item = saved.sq_item;
  if (inherits("__setitem__")) slotsOf(type).sq_ass_item = saved.sq_ass_item;
  for (const nb::handle subclass : nb::handle(&PyType_Type).attr("__subclasses__")(type))
    restoreSlots(subclass, root, saved);
}

// setattr() on a class, or delattr() for None, that preserves the sequence slots of the class and its subclasses. A
// plain setattr() of __getitem__ fills them for good, and torch.tensor() then takes a scalar tensor for a list.
void setMember(const nb::type_object& type, const nb::str& name, nb::handle value) {
  if (PyType_HasFeature(reinterpret_cast<PyTypeObject*>(type.ptr()), Py_TPFLAGS_HEAPTYPE) == 0) {
    throw nb::type_error("only a class made in Python can be changed");
  }
  const PySequenceMethods saved = slotsOf(type);
  if (value.is_none()) {
    nb::delattr(type, name);
  } else {
    nb::setattr(type, name, value);
  }
  restoreSlots(type, type, saved);
}

}  // namespace

void bindMembers(nb::module_& module) { module.def("set_member", setMember, nb::arg(), nb::arg(), nb::arg().none()); }

}  // namespace sol::python
