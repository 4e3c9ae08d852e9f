#include <memory>
#include <unordered_map>
#include <unordered_set>

#include "client/python/native/bindings.h"

namespace sol::python {
namespace {

namespace nb = nanobind;

// The flags that `onCode` returns, as in sol/_core/guards/watch.py.
enum Verdict : uint8_t { kAgain = 1, kMute = 2, kResult = 4 };

class Watch {
 public:
  Watch(nb::callable onCode, nb::callable onBuiltin, nb::callable onResult)
      : onCode_(std::move(onCode)), onBuiltin_(std::move(onBuiltin)), onResult_(std::move(onResult)) {}

  void enter(PyFrameObject* frame) {
    if (muted_ != nullptr) return;
    Code& code = codeOf(frame);
    if ((code.verdict & kAgain) != 0) code.verdict = nb::cast<unsigned>(onCode_(handleOf(frame)));
    if ((code.verdict & kMute) != 0) muted_ = frame;
    if ((code.verdict & kResult) != 0) awaited_.push_back(frame);
  }

  // `result` is null if it has raised.
  void leave(PyFrameObject* frame, PyObject* result) {
    if (muted_ == frame) muted_ = nullptr;
    if (awaited_.empty() || awaited_.back() != frame) return;
    awaited_.pop_back();
    if (result != nullptr) onResult_(handleOf(frame), nb::handle(result));
  }

  void callBuiltin(PyFrameObject* frame, PyObject* callee) {
    if (muted_ != nullptr || !PyCFunction_Check(callee)) return;
    const PyMethodDef* function = reinterpret_cast<PyCFunctionObject*>(callee)->m_ml;
    auto& settled = codeOf(frame).settledCallees;
    if (!settled.contains(function) && !onBuiltin_(handleOf(frame), nb::handle(callee)).is(Py_True))
      settled.insert(function);
  }

 private:
  struct Code {
    nb::object alive;  // Keeps the code object alive, so that its address is not reused.
    unsigned verdict = kAgain;
    std::unordered_set<const PyMethodDef*> settledCallees;
  };

  static nb::handle handleOf(PyFrameObject* frame) { return reinterpret_cast<PyObject*>(frame); }

  Code& codeOf(PyFrameObject* frame) {
    const nb::object code = nb::steal(reinterpret_cast<PyObject*>(PyFrame_GetCode(frame)));
    Code& known = codes_[code.ptr()];
    if (!known.alive.is_valid()) known.alive = code;
    return known;
  }

  nb::callable onCode_;
  nb::callable onBuiltin_;
  nb::callable onResult_;
  std::unordered_map<const PyObject*, Code> codes_;
  const PyFrameObject* muted_ = nullptr;
  std::vector<const PyFrameObject*> awaited_;
};

int onEvent(PyObject* capsule, PyFrameObject* frame, int event, PyObject* argument) try {
  Watch& watch = *static_cast<Watch*>(nb::borrow<nb::capsule>(capsule).data());
  if (event == PyTrace_CALL) watch.enter(frame);
  if (event == PyTrace_RETURN) watch.leave(frame, argument);
  if (event == PyTrace_C_CALL) watch.callBuiltin(frame, argument);
  return 0;
} catch (nb::python_error& error) {
  error.restore();
  return -1;
}

// Installs a profile hook on this thread, which sys.setprofile() removes. A hook written in Python would run on every
// call and double the time of a recording; this one calls into Python only for what is new.
//
// `onCode(frame)` runs before each code object first does. It returns flags: report later calls too, report nothing
// until the code returns, or pass its result to `onResult(frame, result)`. `onBuiltin(frame, callee)` runs before a
// built-in function is called, until it returns false for that function and that caller.
void watchCalls(const nb::callable& onCode, const nb::callable& onBuiltin, const nb::callable& onResult) {
  const nb::capsule watch(new Watch(onCode, onBuiltin, onResult),
                          [](void* owned) noexcept { delete static_cast<Watch*>(owned); });
  PyEval_SetProfile(onEvent, watch.ptr());
}

// Calls `function` with the profile hook suspended. An active hook also halves the speed of all Python code.
nb::object callUnwatched(const nb::callable& function, const nb::args& arguments, const nb::kwargs& keywords) {
#if PY_VERSION_HEX >= 0x030B0000
  PyThreadState_EnterTracing(PyThreadState_Get());
  const std::unique_ptr<PyThreadState, void (*)(PyThreadState*)> resume(PyThreadState_Get(),
                                                                        PyThreadState_LeaveTracing);
#endif
  return function(*arguments, **keywords);
}

}  // namespace

void bindProfile(nb::module_& module) {
  module.def("watch_calls", watchCalls);
  module.def("call_unwatched", callUnwatched);
}

}  // namespace sol::python
