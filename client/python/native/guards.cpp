#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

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

bool sameItems(PyObject* sequence, PyObject* items, bool byIdentity = false) {
  if (PySequence_Fast_GET_SIZE(sequence) != PyTuple_GET_SIZE(items)) return false;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(items); ++i) {
    PyObject* own = PySequence_Fast_GET_ITEM(sequence, i);
    if (own != PyTuple_GET_ITEM(items, i) && (byIdentity || !same(own, PyTuple_GET_ITEM(items, i)))) return false;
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

// Whether Python's state still matches the snapshots. sol/_core/guards/snapshots.py describes their kinds. They stay
// Python objects so that the garbage collector can see what they hold.
bool snapshotsHold(const nanobind::list& snapshots) {
  for (const nanobind::handle snapshot : snapshots) {
    if (!holds(snapshot.ptr())) return false;
  }
  return true;
}

// The set that a probe lists, if that is all it does.
PySetObject* setBehind(nanobind::handle probe) {
  const nanobind::object function = nanobind::getattr(probe, "func", nanobind::none());
  if (!function.is(nanobind::module_::import_("builtins").attr("iter"))) return nullptr;
  const nanobind::object set = probe.attr("args")[0];
  return PySet_CheckExact(set.ptr()) ? reinterpret_cast<PySetObject*>(set.ptr()) : nullptr;
}

std::string_view tableOf(const PySetObject* set) {
  return {reinterpret_cast<const char*>(set->table), (set->mask + 1) * sizeof(setentry)};
}

// A faster snapshotsHold for snapshots that are checked on every call. A large model has thousands, and its weights
// have flushed them from the caches. So most are vouched for by one word each, and the processor fetches many of those
// at a time. Only if such a word has changed does its snapshot have to be looked at.
class Guard {
 public:
  explicit Guard(nanobind::list snapshots) : snapshots_(std::move(snapshots)) {
    for (const nanobind::handle snapshot : snapshots_) {
      if (!addWords(snapshot.ptr())) others_.push_back({snapshot.ptr()});
    }
  }

  bool holds() {
    for (size_t i = 0; i < words_.size(); ++i) {
      const uint64_t now = valueAt(words_[i].address);
      if (now == words_[i].expected) continue;
      if (!python::holds(owners_[i].snapshot)) return false;
      if (owners_[i].isVersion) words_[i].expected = now;
    }
    return std::ranges::all_of(others_, holdsOther);
  }

  // These two show the snapshots to the garbage collector, as they may form a cycle with the guard's owner.
  static int traverse(PyObject* self, visitproc visit, void* arg) {
    Py_VISIT(Py_TYPE(self));
    if (nanobind::inst_ready(self)) Py_VISIT(nanobind::inst_ptr<Guard>(self)->snapshots_.ptr());
    return 0;
  }

  static int clear(PyObject* self) {
    Guard& guard = *nanobind::inst_ptr<Guard>(self);
    guard.words_.clear();
    guard.others_.clear();
    guard.snapshots_.reset();
    return 0;
  }

 private:
  struct Word {
    const void* address;
    uint64_t expected;
  };
  struct Owner {
    PyObject* snapshot;
    bool isVersion;  // Whether its word changes with every write, and never has the same value again.
  };
  struct Other {
    PyObject* snapshot;
    unsigned version = 0;  // Of a class, when the snapshot last held.
    const PySetObject* set = nullptr;
    std::string table;  // The set's, whose keys the snapshot keeps alive.
  };

  static uint64_t valueAt(const void* address) {
    uint64_t value = 0;
    std::memcpy(&value, address, sizeof value);
    return value;
  }

  static bool holdsOther(Other& other) {
    if (other.set != nullptr && tableOf(other.set) == other.table) return true;
    PyObject* target = PyTuple_GET_ITEM(other.snapshot, 1);
    const bool isClass = PyLong_AsLong(PyTuple_GET_ITEM(other.snapshot, 0)) == kMembers;
    const unsigned version =
        isClass && PY_VERSION_HEX >= 0x030C0000 ? reinterpret_cast<PyTypeObject*>(target)->tp_version_tag : 0;
    if (version != 0 && version == other.version) return true;
    if (!python::holds(other.snapshot)) return false;
    other.version = version;
    return true;
  }

  // False if it has found no way to spare a full check.
  bool addWords(PyObject* snapshot) {
    PyObject* target = PyTuple_GET_ITEM(snapshot, 1);
    PyObject* items = PyTuple_GET_ITEM(snapshot, 2);
    const auto add = [&](const void* address, const PyObject* expected, bool isVersion = false) {
      words_.push_back({address, std::bit_cast<uintptr_t>(expected)});
      owners_.push_back({snapshot, isVersion});
      return true;
    };
    const auto item = [&](Py_ssize_t i) { return i < PyTuple_GET_SIZE(items) ? PyTuple_GET_ITEM(items, i) : nullptr; };
    const auto orNull = [](PyObject* value) { return value == Py_None ? nullptr : value; };
    const int64_t kind = PyLong_AsLong(PyTuple_GET_ITEM(snapshot, 0));
    if (kind == kDict && item(0) == nullptr) return add(&reinterpret_cast<PyDictObject*>(target)->ma_used, nullptr);
    if (kind == kClass) return add(static_cast<const void*>(&target->ob_type), item(0));
    if (kind == kCell) return add(static_cast<const void*>(&reinterpret_cast<PyCellObject*>(target)->ob_ref), item(0));
    if (kind == kFunction) {
      const auto* function = reinterpret_cast<PyFunctionObject*>(target);
      add(static_cast<const void*>(&function->func_code), item(0));
      add(static_cast<const void*>(&function->func_defaults), orNull(item(1)));
      return add(static_cast<const void*>(&function->func_kwdefaults), orNull(item(2)));
    }
    if (const PySetObject* set = kind == kProbe ? setBehind(target) : nullptr) {
      if (item(0) == nullptr) return add(&set->used, nullptr);
      const bool isSame = sameItems(nanobind::tuple(nanobind::handle(target)()).ptr(), items, true);
      if (isSame) others_.push_back({.snapshot = snapshot, .set = set, .table = std::string(tableOf(set))});
      return isSame;
    }
#if PY_VERSION_HEX < 0x030C0000
    if (kind == kDict || kind == kItem || kind == kMembers)
      return add(&reinterpret_cast<PyDictObject*>(kind == kMembers ? membersOf(target) : target)->ma_version_tag,
                 nullptr, true);
#endif
    return false;
  }

  nanobind::list snapshots_;
  std::vector<Word> words_;
  std::vector<Owner> owners_;  // Of each word.
  std::vector<Other> others_;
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
