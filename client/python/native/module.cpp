// sol._native: libsol for Python. sol/_native.pyi has the signatures.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "client/daemon.h"
#include "client/python/native/guards.h"
#include "client/python/native/members.h"
#include "client/python/native/profile.h"
#include "client/python/native/tensors.h"
#include "client/table.h"
#include "sdk/installation.h"

namespace sol::python {
namespace {

namespace nb = nanobind;
using client::Executable;

// Also appends each input's address.
std::optional<Executable::Sizes> bind(const Executable& executable, const nb::list& inputs,
                                      std::vector<void*>& addresses) {
  std::vector<client::TensorView> views;
  views.reserve(inputs.size());
  addresses.reserve(inputs.size() + executable.outputCount());
  for (const nb::handle input : inputs) {
    const std::optional<client::TensorView> view = viewTensor(input);
    if (!view) return std::nullopt;
    views.push_back(*view);
    addresses.push_back(view->data);
  }
  return executable.bind(views);
}

// Also appends each output's address.
nb::list allocateOutputs(const Executable& executable, const Executable::Sizes& sizes, nb::handle allocate,
                         std::vector<void*>& addresses) {
  nb::list outputs;
  for (size_t i = 0; i < executable.outputCount(); ++i) {
    const client::Layout layout = executable.outputLayout(i, sizes);
    const nb::object output = nb::isinstance<Allocator>(allocate)
                                  ? nb::cast<const Allocator&>(allocate)(layout)
                                  : allocate(layout.shape, layout.strides, static_cast<int>(layout.dtype));
    const std::optional<client::TensorView> view = viewTensor(output);
    if (!view) fail(SOL_UNSUPPORTED, "the framework made an output that is not in the host's memory");
    addresses.push_back(view->data);
    outputs.append(output);
  }
  return outputs;
}

nb::object run(const Executable& executable, const nb::list& inputs, nb::handle allocate) {
  std::vector<void*> addresses;
  const std::optional<Executable::Sizes> sizes = bind(executable, inputs, addresses);
  if (!sizes) return nb::none();
  const nb::list outputs = allocateOutputs(executable, *sizes, allocate, addresses);
  bool finished = false;
  {
    const nb::gil_scoped_release unlocked;
    finished = executable.run(*sizes, addresses);
  }
  return finished ? nb::object(outputs) : nb::none();
}

std::vector<double> profile(const Executable& executable, const nb::list& inputs, nb::handle allocate) {
  std::vector<void*> addresses;
  const std::optional<Executable::Sizes> sizes = bind(executable, inputs, addresses);
  if (!sizes) fail(SOL_INVALID, "the plan does not hold for these inputs");
  const nb::list outputs = allocateOutputs(executable, *sizes, allocate, addresses);
  const nb::gil_scoped_release unlocked;
  return executable.profile(*sizes, addresses);
}

client::Compiled compile(const client::CompileRequest& request, const nb::object& listener) {
  const client::Observer observer{.compiling =
                                      [&](const auto& hash, const auto& inputs, const auto& outputs) {
                                        const nb::gil_scoped_acquire locked;
                                        listener.attr("compiling")(hash, inputs, outputs);
                                      },
                                  .progress =
                                      [&](const auto& stage, unsigned done, unsigned total) {
                                        const nb::gil_scoped_acquire locked;
                                        listener.attr("progress")(stage, done, total);
                                      },
                                  .waiting =
                                      [&] {
                                        const nb::gil_scoped_acquire locked;
                                        if (PyErr_CheckSignals() != 0) throw nb::python_error();
                                        const nb::object waiting = nb::getattr(listener, "waiting", nb::none());
                                        if (!waiting.is_none()) waiting();
                                      }};
  const nb::gil_scoped_release unlocked;
  return client::compile(request, observer);
}

// Messages may quote paths, which need not be UTF-8.
void raiseError(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const std::string message = error.what();
    const nb::object text = nb::steal(PyUnicode_DecodeUTF8(message.data(), std::ssize(message), "backslashreplace"));
    const nb::object raised = nb::handle(static_cast<PyObject*>(type))(text);
    raised.attr("transient") = error.status() == SOL_UNAVAILABLE || error.status() == SOL_INTERNAL;
    PyErr_SetObject(static_cast<PyObject*>(type), raised.ptr());
  }
}

void bindRequests(nb::module_& module) {
  using client::Compiled;
  using client::CompileRequest;
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  nb::class_<CompileRequest>(module, "CompileRequest")
      .def(nb::init<std::string, std::string, std::string, std::string, unsigned, bool, bool, double,
                    std::vector<int64_t>, std::vector<int64_t>, unsigned>(),
           nb::arg("framework"), nb::arg("model"), nb::arg("name"), nb::arg("device"), nb::arg("threads"),
           nb::arg("autotuning"), nb::arg("compile"), nb::arg("budget"), nb::arg("sizes") = std::vector<int64_t>(),
           nb::arg("dimensions") = std::vector<int64_t>(), nb::arg("determinism") = 0);
  nb::class_<Compiled>(module, "Compiled")
      .def_ro("hash", &Compiled::hash)
      .def_ro("hit", &Compiled::hit)
      .def_ro("kernels_compiled", &Compiled::kernelsCompiled)
      .def_ro("kernel_hits", &Compiled::kernelHits)
      .def_ro("tuning_trials", &Compiled::tuningTrials);
  module.def("compile", compile);
  module.def("plugins", [] { return client::report(client::Topic::Plugins); }, unlocked);
  module.def("devices", [] { return client::report(client::Topic::Devices); }, unlocked);
  module.def("kernel_source", client::kernelSource, unlocked);
  module.def("clear_cache", client::clearCache, unlocked);
  module.def("render_report", [](const std::string& json) { return client::renderReport(json); });
}

void bindExecutable(nb::module_& module) {
  nb::class_<Allocator>(module, "Allocator").def(nb::init<nb::callable, nb::tuple>());
  nb::class_<Executable>(module, "Executable")
      .def("__init__",
           [](Executable* self, const client::Compiled& compiled) { new (self) Executable(compiled.executable); })
      .def("run", run)
      .def("profile", profile)
      .def("variables", &Executable::variables)
      .def_prop_ro("notes", &Executable::notes)
      .def("arena_bytes_at", &Executable::arenaBytesAt)
      .def("arena_bytes", [](const Executable& self, const nb::list& inputs) {
        std::vector<void*> addresses;
        const std::optional<Executable::Sizes> sizes = bind(self, inputs, addresses);
        return sizes ? self.arenaBytes(*sizes) : 0;
      });
}

}  // namespace
}  // namespace sol::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  namespace nb = nanobind;
  nb::set_leak_warnings(false);
  const nb::handle error =
      PyErr_NewExceptionWithDoc("sol.Error", "SOL could not do what was asked.", PyExc_RuntimeError, nullptr);
  error.attr("transient") = false;
  module.attr("Error") = error;
  nb::register_exception_translator(sol::python::raiseError, error.ptr());
  module.attr("version") = std::string(sol::version());
  module.def("snapshots_hold", sol::python::snapshotsHold);
  nb::class_<sol::python::Guard>(module, "Guard", nb::type_slots(sol::python::Guard::kSlots.data()))
      .def(nb::init<nb::list>())
      .def("holds", &sol::python::Guard::holds);
  module.def("watch_calls", sol::python::watchCalls);
  module.def("call_unwatched", sol::python::callUnwatched);
  module.def("set_member", sol::python::setMember, nb::arg(), nb::arg(), nb::arg().none());
  sol::python::bindRequests(module);
  sol::python::bindExecutable(module);
}
