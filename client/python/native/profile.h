#pragma once

#include <nanobind/nanobind.h>

namespace sol::python {

// Installs a profile hook on this thread, which sys.setprofile() removes. A hook in Python would hear of every call,
// and double the time of a recording; this one passes on only what is new.
//
// `onCode(frame)` runs before each code object first does, and must keep that object alive. `onBuiltin(frame, callee)`
// runs before a built-in function is called, until it returns false for that function.
void watchCalls(const nanobind::callable& onCode, const nanobind::callable& onBuiltin);

// Calls `function` with no report of what it does. Reports also slow all Python down to half its speed.
nanobind::object callUnwatched(const nanobind::callable& function, const nanobind::args& arguments);

}  // namespace sol::python
