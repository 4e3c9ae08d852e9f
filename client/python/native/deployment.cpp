#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>

#include "client/deploy/deploy.h"
#include "client/python/native/bindings.h"

namespace sol::python {

namespace nb = nanobind;

void bindDeployment(nb::module_& module) {
  using deploy::FrozenModel;
  using deploy::Tensor;
  // Python keeps the memory alive.
  nb::class_<Tensor>(module, "DeployedTensor")
      .def("__init__",
           [](Tensor* self, std::string name, const std::string& dtype, std::vector<int64_t> shape, uintptr_t address) {
             const std::optional<DType> known = dtypeNamed(dtype);
             if (!known) fail(SOL_UNSUPPORTED, "tensors of {} are not supported", dtype);
             new (self) Tensor{std::move(name),
                               program::Array::borrowed(*known, std::move(shape), std::bit_cast<void*>(address))};
           });
  nb::class_<FrozenModel>(module, "FrozenModel")
      .def(nb::init<std::string, std::vector<Tensor>, std::vector<Tensor>, std::vector<uint32_t>,
                    decltype(FrozenModel::outputs)>())
      .def_rw("outputs", &FrozenModel::outputs)
      .def_static("of_program",
                  [](const std::shared_ptr<program::Program>& program, const std::vector<bool>& vdims,
                     std::vector<Tensor> inputs, const std::vector<Tensor>& given, const std::vector<int>& origins) {
                    std::vector<program::Array> arrays(given.size());
                    std::ranges::transform(given, arrays.begin(), &Tensor::array);
                    return deploy::frozenModelOf(program, vdims, std::move(inputs), std::move(arrays), origins);
                  });
  nb::class_<deploy::Destination>(module, "Destination")
      .def(nb::init<std::string, std::string, std::string, unsigned, unsigned>());
  module.def("deploy", [](const FrozenModel& frozen, const std::string& name, const std::filesystem::path& folder,
                          const deploy::Destination& destination, bool isStatic, const client::CompileRequest& settings,
                          const nb::object& listener) {
    client::PlanSource plans(settings, observerOf(listener));
    const nb::gil_scoped_release unlocked;
    return deploy::deploy(frozen, {name, folder, destination, isStatic}, plans);
  });
}

}  // namespace sol::python
