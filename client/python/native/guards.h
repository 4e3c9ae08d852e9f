#pragma once

#include <nanobind/nanobind.h>

#include <array>
#include <vector>

namespace sol::python {

// Whether Python's state still is as the snapshots have it. sol/guards/snapshots.py describes their
// kinds. They stay Python objects so that the garbage collector can see what they hold.
bool snapshotsHold(const nanobind::list& snapshots);

// The same for snapshots that are checked on every call. A dict or a class that Python has not changed since is passed
// over.
class Guard {
 public:
  explicit Guard(nanobind::list snapshots);
  bool holds();

  // They let the garbage collector see the snapshots, which may lead back to the guard's owner.
  static const std::array<PyType_Slot, 3> kSlots;

 private:
  struct Entry {
    PyObject* snapshot;
    PyObject* versioned;   // Its target, if that is a dict or a class.
    PyObject* suspenders;  // Null, or a list that is empty while the snapshot counts.
    uint64_t version;
  };

  static int traverse(PyObject* self, visitproc visit, void* arg);
  static int clear(PyObject* self);

  nanobind::list snapshots_;
  std::vector<Entry> entries_;
};

}  // namespace sol::python
