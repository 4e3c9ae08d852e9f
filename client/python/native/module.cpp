// sol._native: libsol for Python. sol/_native.pyi has the signatures.
#include <nanobind/stl/string.h>

#include "client/python/native/bindings.h"
#include "sdk/dtype.h"
#include "sdk/error.h"
#include "support/host/installation.h"
#include "support/os/cores.h"

namespace sol::python {
namespace {

namespace nb = nanobind;

void raiseError(const std::exception_ptr& thrown, void* type) {
  try {
    std::rethrow_exception(thrown);
  } catch (const Error& error) {
    const nb::object raised = nb::handle(static_cast<PyObject*>(type))(decoded(error.what()));
    raised.attr("transient") = error.status() == SOL_UNAVAILABLE || error.status() == SOL_INTERNAL;
    raised.attr("unsupported") = error.status() == SOL_UNSUPPORTED;
    nb::dict refusals;
    for (const Refusal& refusal : error.refusals()) refusals[nb::int_(refusal.node)] = decoded(refusal.reason);
    raised.attr("refusals") = refusals;
    PyErr_SetObject(static_cast<PyObject*>(type), raised.ptr());
  }
}

// Maps each dtype's name in the IR to its name in the frameworks, in the order of their numbers.
nb::dict dtypeNames() {
  nb::dict names;
  for (const DTypeInfo& info : kDTypes) names[std::string(info.name).c_str()] = std::string(info.longName);
  return names;
}

}  // namespace
}  // namespace sol::python

NB_MODULE(_native, module) {  // NOLINT(performance-unnecessary-value-param)
  namespace nb = nanobind;
  nb::set_leak_warnings(false);
  const nb::handle error =
      PyErr_NewExceptionWithDoc("sol.Error", "SOL could not do what was asked.", PyExc_RuntimeError, nullptr);
  error.attr("transient") = false;
  error.attr("unsupported") = false;
  error.attr("refusals") = nb::dict();
  module.attr("Error") = error;
  nb::register_exception_translator(sol::python::raiseError, error.ptr());
  module.attr("version") = std::string(sol::version());
  module.attr("dtypes") = sol::python::dtypeNames();
  module.def("usable_cores", sol::usableCores);
  sol::python::bindGuards(module);
  sol::python::bindPatterns(module);
  sol::python::bindProfile(module);
  sol::python::bindMembers(module);
  sol::python::bindRequests(module);
  sol::python::bindAllocator(module);
  sol::python::bindExecution(module);
  sol::python::bindPrograms(module);
  sol::python::bindDeployment(module);
}
