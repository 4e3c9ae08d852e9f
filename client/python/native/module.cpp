// sol._native: libsol for Python. sol/_native.pyi has the signatures.
#include <nanobind/nanobind.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "client/daemon.h"
#include "client/python/native/contents.h"
#include "client/python/native/deployment.h"
#include "client/python/native/execution.h"
#include "client/python/native/flows.h"
#include "client/python/native/guards.h"
#include "client/python/native/in_place.h"
#include "client/python/native/listener.h"
#include "client/python/native/members.h"
#include "client/python/native/offload.h"
#include "client/python/native/profile.h"
#include "client/table.h"
#include "sdk/cores.h"
#include "sdk/error.h"
#include "sdk/installation.h"

namespace sol::python {
namespace {

namespace nb = nanobind;

client::Compiled compile(const client::CompileRequest& request, const nb::object& listener) {
  const client::Observer observer = observerOf(listener);
  const nb::gil_scoped_release unlocked;
  return client::compile(request, observer);
}

void raiseError(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object raised = nb::handle(static_cast<PyObject*>(type))(decoded(error.what()));
    raised.attr("transient") = error.status() == SOL_UNAVAILABLE || error.status() == SOL_INTERNAL;
    PyErr_SetObject(static_cast<PyObject*>(type), raised.ptr());
  }
}

void bindRequests(nb::module_& module) {
  using client::Compiled;
  using client::CompileRequest;
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  using Names = std::vector<std::string>;
  nb::class_<client::Precision>(module, "Precision")
      .def(nb::init<std::string, Names, Names, std::map<std::string, std::string>>());
  nb::class_<CompileRequest>(module, "CompileRequest")
      .def(nb::init<std::string, std::string, std::string, std::string, unsigned, bool, bool, double,
                    std::vector<int64_t>, std::vector<int64_t>, unsigned, std::vector<uint32_t>, client::Precision,
                    bool, bool, std::string, std::string>(),
           nb::arg("framework"), nb::arg("model"), nb::arg("name"), nb::arg("device"), nb::arg("threads"),
           nb::arg("autotuning"), nb::arg("compile"), nb::arg("budget"), nb::arg("sizes") = std::vector<int64_t>(),
           nb::arg("dimensions") = std::vector<int64_t>(), nb::arg("determinism") = 0,
           nb::arg("frozen") = std::vector<uint32_t>(), nb::arg("precision") = client::Precision(),
           nb::arg("keep_layouts") = false, nb::arg("tune_more") = false, nb::arg("compiler_options") = "",
           nb::arg("card") = "")
      .def_rw("remote", &CompileRequest::remote, nb::arg().none());
  nb::class_<Compiled>(module, "Compiled")
      .def_ro("hash", &Compiled::hash)
      .def_ro("hit", &Compiled::hit)
      .def_ro("kernels_compiled", &Compiled::kernelsCompiled)
      .def_ro("kernel_hits", &Compiled::kernelHits)
      .def_ro("tuning_trials", &Compiled::tuningTrials)
      .def_prop_ro("miss", [](const Compiled& self) { return decoded(self.miss); });
  module.def("compile", compile);
  module.def("plugins", [] { return client::report(client::Topic::Plugins); }, unlocked);
  module.def("devices", [] { return client::report(client::Topic::Devices); }, unlocked);
  module.def("kernel_source", [](const std::string& symbol) { return client::kernelSource(symbol); }, unlocked);
  module.def("clear_cache", [](const std::string& job) { client::clearCache(job); }, unlocked);
  module.def("render_report", [](const std::string& json) { return client::renderReport(json); });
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
  module.def("usable_cores", sol::usableCores);
  module.def("snapshots_hold", sol::python::snapshotsHold);
  nb::class_<sol::python::Guard>(module, "Guard", nb::type_slots(sol::python::Guard::kSlots.data()))
      .def(nb::init<nb::list>())
      .def("holds", &sol::python::Guard::holds);
  nb::class_<sol::python::Contents>(module, "Contents")
      .def(nb::init<std::vector<std::pair<uintptr_t, size_t>>>())
      .def("unchanged", &sol::python::Contents::unchanged);
  module.def("watch_calls", sol::python::watchCalls);
  module.def("call_unwatched", sol::python::callUnwatched);
  module.def("set_member", sol::python::setMember, nb::arg(), nb::arg(), nb::arg().none());
  sol::python::bindRequests(module);
  sol::python::bindExecutable(module);
  sol::python::bindOffload(module);
  sol::python::bindInPlace(module);
  sol::python::bindFlows(module);
  sol::python::bindDeployment(module);
}
