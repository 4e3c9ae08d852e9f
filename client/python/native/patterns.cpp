// Takes a call's arguments apart, if they have the structure of an earlier call's. sol/pytorch/guards/patterns.py makes
// the patterns, which stay Python objects so that the garbage collector can see what they hold.
#include <algorithm>
#include <bit>
#include <vector>

#include "client/python/native/bindings.h"

namespace sol::python {
namespace {

namespace nb = nanobind;

enum Kind : uint8_t { kValue, kInteger, kTensor, kTensorAgain, kObjectAgain, kAttributes, kSplit };

bool isEqual(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_CheckExact(a))
    return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(a)) == std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(b));
  const int outcome = PyObject_RichCompareBool(a, b, Py_EQ);
  if (outcome < 0) throw nb::python_error();
  return outcome == 1;
}

struct Match {
  bool add(PyObject* pattern, PyObject* value) {
    const auto field = [&](Py_ssize_t i) { return PyTuple_GET_ITEM(pattern, i); };
    const int64_t kind = PyLong_AsLong(field(0));
    if (kind == kValue) return isEqual(value, field(1));
    if (kind == kTensorAgain || kind == kObjectAgain)
      return value == PyList_GET_ITEM((kind == kTensorAgain ? tensors : objects).ptr(), PyLong_AsSsize_t(field(1)));
    if (reinterpret_cast<PyObject*>(Py_TYPE(value)) != field(1)) return false;
    if (kind == kInteger || kind == kTensor) {
      (kind == kInteger ? integers : tensors).append(nb::handle(value));
      return true;
    }
    if (field(2) == Py_True) objects.append(nb::handle(value));
    if (kind == kAttributes) return addAttributes(value, field(3), field(4));
    const nb::object split = nb::handle(field(5))(nb::handle(value));
    const nb::object parts = split[1];
    if (!isEqual(PyTuple_GET_ITEM(split.ptr(), 0), field(3)) ||
        PyList_GET_SIZE(parts.ptr()) != PyTuple_GET_SIZE(field(4)))
      return false;
    for (Py_ssize_t i = 0; i < PyList_GET_SIZE(parts.ptr()); ++i) {
      if (!add(PyTuple_GET_ITEM(field(4), i), PyList_GET_ITEM(parts.ptr(), i))) return false;
    }
    return true;
  }

  bool addAttributes(PyObject* owner, PyObject* names, PyObject* parts) {
    const nb::object table = nb::steal(PyObject_GenericGetDict(owner, nullptr));
    if (!table.is_valid()) throw nb::python_error();
    if (PyDict_GET_SIZE(table.ptr()) != PyTuple_GET_SIZE(names)) return false;
    PyObject* name = nullptr;
    PyObject* value = nullptr;
    for (Py_ssize_t position = 0, i = 0; PyDict_Next(table.ptr(), &position, &name, &value) != 0; ++i) {
      const nb::object held = nb::borrow(value);
      if (i >= PyTuple_GET_SIZE(names) || !isEqual(name, PyTuple_GET_ITEM(names, i)) ||
          !add(PyTuple_GET_ITEM(parts, i), value))
        return false;
    }
    return true;
  }

  // What was several things in the earlier call must not be one now.
  bool areDistinct() const {
    std::vector<PyObject*> all;
    for (const nb::list* list : {&tensors, &objects}) {
      for (const nb::handle each : *list) all.push_back(each.ptr());
    }
    std::ranges::sort(all);
    return std::ranges::adjacent_find(all) == all.end();
  }

  nb::list tensors;
  nb::list integers;
  nb::list objects;
};

nb::object match(const nb::tuple& patterns, const nb::tuple& values) {
  Match found;
  for (size_t i = 0; i < patterns.size(); ++i) {
    if (!found.add(nb::handle(patterns[i]).ptr(), nb::handle(values[i]).ptr())) return nb::none();
  }
  return found.areDistinct() ? nb::object(nb::make_tuple(found.tensors, found.integers, found.objects)) : nb::none();
}

}  // namespace

void bindPatterns(nb::module_& module) { module.def("match_patterns", match); }

}  // namespace sol::python
