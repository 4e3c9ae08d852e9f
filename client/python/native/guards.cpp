#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <bit>

#include "client/python/native/bindings.h"

namespace sol::python {
namespace {

enum Kind : uint8_t { kDict, kItem, kList, kCell, kProbe, kClass, kFunction, kMembers, kUnless };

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
    PyObject* known = PyTuple_GET_ITEM(items, i + 1);
    if (!same(key, PyTuple_GET_ITEM(items, i)) || (!same(value, known) && known != Py_NotImplemented)) return false;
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

PyObject* orNone(PyObject* value) { return value == nullptr ? Py_None : value; }

PyObject* membersOf(PyObject* type) { return reinterpret_cast<PyTypeObject*>(type)->tp_dict; }

bool holds(PyObject* snapshot) {
  PyObject* target = PyTuple_GET_ITEM(snapshot, 1);
  PyObject* items = PyTuple_GET_ITEM(snapshot, 2);
  const auto optionalAt = [&](Py_ssize_t i) {
    return i < PyTuple_GET_SIZE(items) ? PyTuple_GET_ITEM(items, i) : nullptr;
  };
  switch (PyLong_AsLong(PyTuple_GET_ITEM(snapshot, 0))) {
    case kDict: return sameDict(target, items);
    case kMembers: return sameDict(membersOf(target), items);
    case kItem: return same(PyDict_GetItem(target, optionalAt(0)), optionalAt(1));
    case kList: return sameItems(target, items);
    case kCell: return same(PyCell_GET(target), optionalAt(0));
    case kProbe: return sameItems(nanobind::tuple(nanobind::handle(target)()).ptr(), items);
    case kClass: return reinterpret_cast<PyObject*>(Py_TYPE(target)) == optionalAt(0);
    case kFunction:
      return PyFunction_GET_CODE(target) == optionalAt(0) && orNone(PyFunction_GET_DEFAULTS(target)) == optionalAt(1) &&
             orNone(PyFunction_GET_KW_DEFAULTS(target)) == optionalAt(2);
    case kUnless: return PyList_GET_SIZE(target) > 0 || holds(optionalAt(0));
    default: return false;
  }
}

// The version tag of a dict or a class, which changes with every write. 0 where Python keeps none.
uint64_t versionOf(PyObject* target) {
  if (target == nullptr) return 0;
#if PY_VERSION_HEX < 0x030C0000
  return reinterpret_cast<PyDictObject*>(PyType_Check(target) ? membersOf(target) : target)->ma_version_tag;
#else
  return PyType_Check(target) ? reinterpret_cast<PyTypeObject*>(target)->tp_version_tag : 0;
#endif
}

// Whether Python's state still matches the snapshots. sol/_core/guards/snapshots.py describes their kinds. They stay
// Python objects so that the garbage collector can see what they hold.
bool snapshotsHold(const nanobind::list& snapshots) {
  for (const nanobind::handle snapshot : snapshots) {
    if (!holds(snapshot.ptr())) return false;
  }
  return true;
}

// A faster snapshotsHold for snapshots that are checked on every call. It skips a dict or a class whose version tag has
// not changed.
class Guard {
 public:
  explicit Guard(nanobind::list snapshots) : snapshots_(std::move(snapshots)) {
    for (const nanobind::handle whole : snapshots_) {
      PyObject* snapshot = whole.ptr();
      PyObject* suspenders = nullptr;
      if (PyLong_AsLong(PyTuple_GET_ITEM(snapshot, 0)) == kUnless) {
        suspenders = PyTuple_GET_ITEM(snapshot, 1);
        snapshot = PyTuple_GET_ITEM(PyTuple_GET_ITEM(snapshot, 2), 0);
      }
      const int64_t kind = PyLong_AsLong(PyTuple_GET_ITEM(snapshot, 0));
      const bool hasVersion = kind == kDict || kind == kItem || kind == kMembers;
      entries_.push_back({snapshot, hasVersion ? PyTuple_GET_ITEM(snapshot, 1) : nullptr, suspenders, 0});
    }
  }

  bool holds() {
    for (Entry& entry : entries_) {
      const uint64_t version = versionOf(entry.versioned);
      if (version != 0 && version == entry.version) continue;
      if (entry.suspenders != nullptr && PyList_GET_SIZE(entry.suspenders) > 0) continue;
      if (!python::holds(entry.snapshot)) return false;
      entry.version = version;
    }
    return true;
  }

  // These two show the snapshots to the garbage collector, as they may form a cycle with the guard's owner.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (nanobind::inst_ready(self)) Py_VISIT(nanobind::inst_ptr<Guard>(self)->snapshots_.ptr());
    return 0;
  }

  static int clear(PyObject* self) {
    Guard& guard = *nanobind::inst_ptr<Guard>(self);
    guard.entries_.clear();
    guard.snapshots_.reset();
    return 0;
  }

 private:
  struct Entry {
    PyObject* snapshot;
    PyObject* versioned;   // Its target, if that is a dict or a class.
    PyObject* suspenders;  // Null, or a list. The snapshot is checked only while it is empty.
    uint64_t version;
  };

  nanobind::list snapshots_;
  std::vector<Entry> entries_;
};

// A snapshot of some ranges of memory, to detect changes to them. The caller keeps that memory alive.
class Contents {
 public:
  // Addresses, each with a count of bytes.
  explicit Contents(const std::vector<std::pair<uintptr_t, size_t>>& ranges) {
    for (const auto& [address, bytes] : ranges) {
      const auto* start = std::bit_cast<const char*>(address);
      copies_.emplace_back(start, std::string(start, bytes));
    }
  }

  bool unchanged() const {
    return std::ranges::all_of(
        copies_, [](const auto& copy) { return std::string_view(copy.first, copy.second.size()) == copy.second; });
  }

 private:
  std::vector<std::pair<const char*, std::string>> copies_;
};

}  // namespace

void bindGuards(nanobind::module_& module) {
  static const std::array<PyType_Slot, 3> kSlots{{{Py_tp_traverse, reinterpret_cast<void*>(Guard::traverse)},
                                                  {Py_tp_clear, reinterpret_cast<void*>(Guard::clear)},
                                                  {0, nullptr}}};
  module.def("snapshots_hold", snapshotsHold);
  nanobind::class_<Guard>(module, "Guard", nanobind::type_slots(kSlots.data()))
      .def(nanobind::init<nanobind::list>())
      .def("holds", &Guard::holds);
  nanobind::class_<Contents>(module, "Contents")
      .def(nanobind::init<std::vector<std::pair<uintptr_t, size_t>>>())
      .def("unchanged", &Contents::unchanged);
}

}  // namespace sol::python
