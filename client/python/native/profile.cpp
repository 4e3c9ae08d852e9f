#include "client/python/native/profile.h"

#include <memory>
#include <unordered_set>

namespace sol::python {
namespace {

namespace nb = nanobind;

struct Watch {
  nb::callable onCode;
  nb::callable onBuiltin;
  std::unordered_set<const void*> settled;
};

int onEvent(PyObject* capsule, PyFrameObject* frame, int event, PyObject* callee) try {
  Watch& watch = *static_cast<Watch*>(nb::borrow<nb::capsule>(capsule).data());
  const nb::handle where(reinterpret_cast<PyObject*>(frame));
  if (event == PyTrace_CALL) {
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    if (watch.settled.insert(code.ptr()).second) watch.onCode(where);
  } else if (event == PyTrace_C_CALL && PyCFunction_Check(callee)) {
    const PyMethodDef* function = reinterpret_cast<PyCFunctionObject*>(callee)->m_ml;
    if (!watch.settled.contains(function) && !watch.onBuiltin(where, nb::handle(callee)).is(Py_True)) {
      watch.settled.insert(function);
    }
  }
  return 0;
} catch (nb::python_error& error) {
  error.restore();
  return -1;
}

}  // namespace

void watchCalls(const nb::callable& onCode, const nb::callable& onBuiltin) {
  const nb::capsule watch(new Watch{onCode, onBuiltin, {}},
                          [](void* owned) noexcept { delete static_cast<Watch*>(owned); });
  PyEval_SetProfile(onEvent, watch.ptr());
}

nb::object callUnwatched(const nb::callable& function, const nb::args& arguments) {
#if PY_VERSION_HEX >= 0x030B0000
  PyThreadState_EnterTracing(PyThreadState_Get());
  const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> resume(PyThreadState_Get(),
                                                                        PyThreadState_LeaveTracing);
#endif
  return function(*arguments);
}

}  // namespace sol::python
