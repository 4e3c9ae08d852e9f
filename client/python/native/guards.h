#pragma once

#include <nanobind/nanobind.h>

namespace sol::python {

// Whether Python's state still is as the snapshots have it. sol/pytorch/guards.py makes them, and describes their
// kinds. They stay Python objects so that the garbage collector can see what they hold.
bool snapshotsHold(const nanobind::list& snapshots);

}  // namespace sol::python
