#include "client/python/native/guards.h"

#include <bit>

namespace sol::python {
namespace {

enum Kind : uint8_t { kDict, kItem, kList, kCell, kProbe, kClass };

// The same object, or an equal one of a type whose identity means nothing.
bool same(PyObject* a, PyObject* b) {
  if (a == b) return true;
  if (a == nullptr || b == nullptr || Py_TYPE(a) != Py_TYPE(b)) return false;
  if (PyFloat_CheckExact(a)) {
    return std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(a)) == std::bit_cast<uint64_t>(PyFloat_AS_DOUBLE(b));
  }
  const bool plain =
      PyLong_CheckExact(a) || PyUnicode_CheckExact(a) || PyBytes_CheckExact(a) || PyFrozenSet_CheckExact(a);
  return plain && PyObject_RichCompareBool(a, b, Py_EQ) == 1;
}

bool sameDict(PyObject* dict, PyObject* items) {
  if (2 * PyDict_GET_SIZE(dict) != PyTuple_GET_SIZE(items)) return false;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  for (Py_ssize_t position = 0, i = 0; PyDict_Next(dict, &position, &key, &value) != 0; i += 2) {
    if (!same(key, PyTuple_GET_ITEM(items, i)) || !same(value, PyTuple_GET_ITEM(items, i + 1))) return false;
  }
  return true;
}

bool sameItems(PyObject* sequence, PyObject* items) {
  if (PySequence_Fast_GET_SIZE(sequence) != PyTuple_GET_SIZE(items)) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(items); ++i) {
    if (!same(PySequence_Fast_GET_ITEM(sequence, i), PyTuple_GET_ITEM(items, i))) return false;
  }
  return true;
}

bool holds(PyObject* snapshot) {
  PyObject* target = PyTuple_GET_ITEM(snapshot, 1);
  PyObject* items = PyTuple_GET_ITEM(snapshot, 2);
  const auto optionalAt = [&](Py_ssize_t i) {
    return i < PyTuple_GET_SIZE(items) ? PyTuple_GET_ITEM(items, i) : nullptr;
  };
  switch (PyLong_AsLong(PyTuple_GET_ITEM(snapshot, 0))) {
    case kDict: return sameDict(target, items);
    case kItem: return same(PyDict_GetItem(target, optionalAt(0)), optionalAt(1));
    case kList: return sameItems(target, items);
    case kCell: return same(PyCell_GET(target), optionalAt(0));
    case kProbe: return sameItems(nanobind::tuple(nanobind::handle(target)()).ptr(), items);
    case kClass: return reinterpret_cast<PyObject*>(Py_TYPE(target)) == optionalAt(0);
    default: return false;
  }
}

}  // namespace

bool snapshotsHold(const nanobind::list& snapshots) {
  for (const nanobind::handle snapshot : snapshots) {
    if (!holds(snapshot.ptr())) return false;
  }
  return true;
}

}  // namespace sol::python
