#include "client/python/native/offload.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "client/daemon.h"
#include "client/offload.h"
#include "client/python/native/tensors.h"
#include "client/remote/remote.h"
#include "sdk/installation.h"
#include "sdk/schemas/device.capnp.h"
#include "sdk/wire.h"

namespace sol::python {
namespace {

namespace nb = nanobind;
using client::Offload;
using client::Operand;
using client::Resident;

// A tensor on the host, or a Resident.
std::optional<client::TensorView> viewOf(nb::handle value) {
  if (!nb::isinstance<Resident>(value)) return viewTensor(value);
  const client::Layout& layout = nb::cast<const Resident&>(value).layout;
  return client::TensorView{nullptr, layout.dtype, layout.shape, layout.strides};
}

// One call's way through the stages of a plan.
struct Visit {
  bool fits(size_t buffer, nb::handle value) const {
    const std::optional<client::TensorView> view = viewOf(value);
    return view && plan->fits(buffer, *view, sizes);
  }

  std::vector<Operand> operands(size_t stage, const nb::list& inputs) const {
    const std::vector<uint32_t>& buffers = plan->stages().at(stage).inputs;
    std::vector<Operand> found(buffers.size());
    for (size_t i = 0; i < buffers.size(); ++i) {
      const std::optional<client::TensorView> view = viewOf(inputs[i]);
      if (!view || !plan->fits(buffers[i], *view, sizes))
        fail(SOL_INVALID, "a tensor does not fit buffer {}", buffers[i]);
      found[i].host = view->data;
      if (!nb::isinstance<Resident>(inputs[i])) continue;
      const auto& resident = nb::cast<const Resident&>(inputs[i]);
      if (resident.device != &plan->device()) fail(SOL_INVALID, "a tensor is on another device than the plan");
      found[i].device = resident.memory;
    }
    return found;
  }

  nb::object run(size_t stage, const nb::list& inputs, const std::set<uint32_t>& staying, const Allocator& allocate,
                 const client::Prepared* prepared) {
    const std::vector<Operand> given = operands(stage, inputs);
    const std::vector<uint32_t>& buffers = plan->stages()[stage].outputs;
    std::vector<Operand> made(buffers.size());
    std::vector<nb::object> results(buffers.size());
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (staying.contains(buffers[i])) continue;
      results[i] = allocate(plan->layout(buffers[i], sizes));
      made[i].host = dataOf(results[i]);
    }
    bool finished = false;
    {
      const nb::gil_scoped_release unlocked;
      finished = plan->offloadStage(stage, sizes, given, made, timings ? &*timings : nullptr, prepared);
    }
    if (!finished) return nb::none();
    nb::list outputs;
    for (size_t i = 0; i < buffers.size(); ++i) {
      outputs.append(results[i].is_valid()
                         ? results[i]
                         : nb::cast(Resident{plan->layout(buffers[i], sizes), &plan->device(), made[i].device}));
    }
    return outputs;
  }

  client::Prepared prepare(const nb::list& inputs, client::Shelf& shelf) const {
    const std::vector<Operand> given = operands(0, inputs);
    const nb::gil_scoped_release unlocked;
    return plan->upload(sizes, given, shelf);
  }

  static void* dataOf(nb::handle tensor) {
    const std::optional<client::TensorView> view = viewTensor(tensor);
    if (!view) fail(SOL_UNSUPPORTED, "the framework made an output that is not in the host's memory");
    return view->data;
  }

  const Offload* plan;
  Offload::Sizes sizes;
  std::optional<std::vector<client::Timing>> timings;
};

std::optional<Visit> visit(const Offload& plan, const nb::list& inputs) {
  std::vector<client::TensorView> views;
  for (const nb::handle input : inputs) {
    const std::optional<client::TensorView> view = viewOf(input);
    if (!view) return std::nullopt;
    views.push_back(*view);
  }
  std::optional<Offload::Sizes> sizes = plan.bind(views);
  return sizes ? std::optional(Visit{&plan, std::move(*sizes)}) : std::nullopt;
}

nb::object fetch(const Resident& resident, const Allocator& allocate) {
  nb::object tensor = allocate(resident.layout);
  void* const host = Visit::dataOf(tensor);
  if (const nb::gil_scoped_release unlocked; host != nullptr) resident.copyTo(host);
  return tensor;
}

// Each one's model, its architecture, why it cannot run, and its UUID. Nothing if no such runtime lists its devices.
auto localDevices(const std::string& name) {
  std::optional<std::vector<std::tuple<std::string, std::string, std::string, std::string>>> found;
  std::filesystem::path path;
  try {
    path = runtimePath(name);
  } catch (const Error&) {  // The name may be a device's and not its runtime's.
    return found;
  }
  if (!hasOwnMemory(loadRuntime(path))) return found;
  const Decoded<wire::Description> survey(surveyDevices(loadRuntime(path)));
  found.emplace();
  for (const auto device : survey->getDevices())
    found->emplace_back(device.getModel(), device.getArchitecture(), device.getUnavailable(), device.getUuid());
  return found;
}

}  // namespace

void bindOffload(nb::module_& module) {
  const auto unlocked = nb::call_guard<nb::gil_scoped_release>();
  module.def("local_devices", localDevices, unlocked);
  module.def(
      "reach",
      [](const std::string& via, const std::string& device, uint32_t index) {
        const client::Remote& remote = client::Remote::reach({via, device, index}, [] {
          const nb::gil_scoped_acquire locked;
          if (PyErr_CheckSignals() != 0) throw nb::python_error();
        });
        return std::tuple(remote.number(), remote.target(), remote.threads());
      },
      unlocked);
  module.def("traffic", [] {
    const client::Traffic& all = client::traffic();
    return std::tuple(all.weights.load(), all.uploaded.load(), all.downloaded.load());
  });
  nb::class_<Resident>(module, "Resident")
      .def_prop_ro("layout",
                   [](const Resident& self) {
                     return std::tuple(self.layout.shape, self.layout.strides, static_cast<int>(self.layout.dtype));
                   })
      .def("serves", [](const Resident& self, const Offload& plan) { return self.device == &plan.device(); })
      .def("fetch", fetch);
  nb::class_<Visit>(module, "Visit")
      .def("fits", &Visit::fits)
      .def("blank", [](const Visit& self, size_t buffer,
                       const Allocator& allocate) { return allocate(self.plan->layout(buffer, self.sizes)); })
      .def("run", &Visit::run, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg("prepared") = nb::none())
      .def("prepare", &Visit::prepare)
      .def_rw("timings", &Visit::timings);
  nb::class_<Offload, client::Executable>(module, "Offload")
      .def(
          "__init__",
          [](Offload* self, const client::Compiled& compiled, uint32_t device, std::vector<uint32_t> frozen,
             bool remote) {
            new (self)
                Offload(compiled.executable, device, std::move(frozen), remote ? &client::remoteRuntime() : nullptr);
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg("remote") = false)
      .def("visit", visit, nb::keep_alive<0, 1>())
      .def_prop_ro("frozen", &Offload::frozen)
      .def(
          "costs",
          [](const Offload& self) {
            const client::OffloadCosts costs = self.costs();
            return std::tuple(costs.checksumBytes, costs.checksumSeconds, costs.copiedBytes);
          },
          unlocked);
}

}  // namespace sol::python
