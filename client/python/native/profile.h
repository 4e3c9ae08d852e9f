#pragma once

#include <nanobind/nanobind.h>

namespace sol::python {

// Installs a profile hook on this thread, which sys.setprofile() removes. A hook in Python would hear of every call,
// and double the time of a recording; this one passes on only what is new.
//
// `onCode(frame)` runs before each code object first does. Its answer may ask to hear of that code's later calls, of
// nothing until the code returns, and of what it returns, through `onResult(frame, result)`. `onBuiltin(frame, callee)`
// runs before a built-in function is called, until it returns false for that function and that caller.
void watchCalls(const nanobind::callable& onCode, const nanobind::callable& onBuiltin,
                const nanobind::callable& onResult);

// Calls `function` with no report of what it does. Reports also slow all Python down to half its speed.
nanobind::object callUnwatched(const nanobind::callable& function, const nanobind::args& arguments,
                               const nanobind::kwargs& keywords);

}  // namespace sol::python
