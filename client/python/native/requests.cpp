#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "client/plans/plan_source.h"
#include "client/python/native/bindings.h"
#include "client/remote/remote.h"
#include "client/reports/table.h"

namespace sol::python {
namespace {

namespace nb = nanobind;
using client::Compiled;
using client::CompileRequest;

Compiled requestPlan(const CompileRequest& request, const nb::object& listener) {
  const client::Observer observer = observerOf(listener);
  const nb::gil_scoped_release unlocked;
  return client::requestPlan(request, observer);
}

auto reach(const std::string& via, const std::string& device, uint32_t index) {
  const client::Remote& remote = client::Remote::reach({via, device, index}, [] {
    const nb::gil_scoped_acquire locked;
    if (PyErr_CheckSignals() != 0) throw nb::python_error();
  });
  return std::tuple(remote.number(), remote.target(), remote.threads());
}

auto counters() {
  auto all = client::processCounters().list();
  const client::Traffic& traffic = client::traffic();
  all.insert(all.end(), {{"library_calls", traffic.libraryCalls.load()},
                         {"weight_bytes_uploaded", traffic.weights.load()},
                         {"bytes_uploaded", traffic.uploaded.load()},
                         {"bytes_downloaded", traffic.downloaded.load()}});
  return all;
}

void bindMessages(nb::module_& module) {
  using client::NetworkRequest;
  using client::Place;
  using client::Precision;
  using Names = std::vector<std::string>;
  using enum Precision::Purpose;
  nb::enum_<Precision::Purpose>(module, "Purpose")
      .value("run", Run)
      .value("plain", Plain)
      .value("errors", Errors)
      .value("ranges", Ranges);
  nb::class_<Precision>(module, "Precision")
      .def(nb::init<std::string, Names, Names, std::map<std::string, std::string>, Precision::Purpose>());
  nb::class_<NetworkRequest>(module, "NetworkRequest")
      .def(nb::init<std::string, std::vector<int64_t>, std::vector<uint32_t>>(), nb::arg("model"),
           nb::arg("dimensions") = std::vector<int64_t>(), nb::arg("frozen") = std::vector<uint32_t>());
  nb::class_<Place>(module, "Place")
      .def(nb::init<std::string, unsigned, std::string, std::optional<uint32_t>, unsigned, bool>(), nb::arg("device"),
           nb::arg("threads"), nb::arg("gpu") = "", nb::arg("remote") = nb::none(), nb::arg("index") = 0,
           nb::arg("zero_copy") = false);
  nb::class_<CompileRequest>(module, "CompileRequest")
      .def(nb::init<std::string, std::string, NetworkRequest, Place, bool, bool, double, unsigned, Precision, bool,
                    bool, std::string>(),
           nb::arg("framework"), nb::arg("name"), nb::arg("network"), nb::arg("place"), nb::arg("autotuning"),
           nb::arg("compile"), nb::arg("budget"), nb::arg("determinism") = 0, nb::arg("precision") = Precision(),
           nb::arg("keep_layouts") = false, nb::arg("tune_more") = false, nb::arg("compiler_options") = "");
  nb::class_<Compiled>(module, "Compiled")
      .def_ro("hash", &Compiled::hash)
      .def_ro("hit", &Compiled::hit)
      .def_ro("kernels_compiled", &Compiled::kernelsCompiled)
      .def_ro("kernel_hits", &Compiled::kernelHits)
      .def_ro("tuning_trials", &Compiled::tuningTrials)
      .def_prop_ro("miss", [](const Compiled& self) { return decoded(self.miss); });
  using client::LocalDevice;
  nb::class_<LocalDevice>(module, "LocalDevice")
      .def_ro("model", &LocalDevice::model)
      .def_ro("architecture", &LocalDevice::architecture)
      .def_ro("unavailable", &LocalDevice::unavailable)
      .def_ro("uuid", &LocalDevice::uuid);
}

}  // namespace

void bindRequests(nb::module_& module) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  bindMessages(module);
  module.def("request_plan", requestPlan);
  module.def("load_plan", [](const CompileRequest& request, const Compiled& compiled) {
    return client::loadPlan(request, compiled, false);
  });
  module.def("counters", counters);
  module.def("default_threads", client::defaultThreads);
  module.def("local_devices", client::localDevices, unlocked);
  module.def("reach", reach, unlocked);
  module.def("plugins", [] { return client::report(client::Topic::Plugins); }, unlocked);
  module.def("devices", [] { return client::report(client::Topic::Devices); }, unlocked);
  module.def("kernel_source", [](const std::string& symbol) { return client::kernelSource(symbol); }, unlocked);
  module.def("clear_cache", [](const std::string& job) { client::clearCache(job); }, unlocked);
  module.def("render_report", [](const std::string& json) { return client::renderReport(json); });
}

}  // namespace sol::python
