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
  // Python keeps the memory alive. The address 0 gives a tensor without data.
  nb::class_<Tensor>(module, "DeployedTensor")
      .def("__init__",
           [](Tensor* self, std::string name, const std::string& dtype, std::vector<int64_t> shape, uintptr_t address) {
             const std::optional<DType> known = dtypeNamed(dtype);
             if (!known) fail(SOL_UNSUPPORTED, "tensors of {} are not supported", dtype);
             program::Array array{*known, shape};
             if (address != 0 || array.count() == 0)
               array = program::Array::borrowed(*known, std::move(shape), std::bit_cast<void*>(address));
             new (self) Tensor{std::move(name), std::move(array)};
           });
  nb::class_<deploy::StateUse>(module, "StateUse").def(nb::init<Tensor, uint32_t, int32_t>());
  nb::class_<FrozenModel>(module, "FrozenModel")
      .def(nb::init<std::string, std::vector<Tensor>, std::vector<Tensor>, std::vector<uint32_t>,
                    decltype(FrozenModel::outputs), std::vector<deploy::StateUse>>())
      .def_ro("inputs", &FrozenModel::inputs)
      .def_rw("outputs", &FrozenModel::outputs)
      .def_static("of_program",
                  [](const std::shared_ptr<program::Program>& program, const std::vector<bool>& vdims,
                     std::vector<Tensor> inputs, const std::vector<Tensor>& given, const std::vector<int>& origins) {
                    std::vector<program::Array> arrays(given.size());
                    std::ranges::transform(given, arrays.begin(), &Tensor::array);
                    return deploy::frozenModelOf(program, vdims, std::move(inputs), std::move(arrays), origins);
                  });
  nb::class_<deploy::StateTensor>(module, "StateTensor").def(nb::init<Tensor, int>());
  nb::class_<deploy::Method>(module, "DeployedMethod")
      .def(nb::init<std::string, std::vector<Tensor>, std::vector<FrozenModel>, int>());
  nb::class_<deploy::Module>(module, "DeployedModule")
      .def(nb::init<std::vector<deploy::Method>, std::vector<deploy::StateTensor>>());
  nb::class_<deploy::Destination>(module, "Destination")
      .def(nb::init<std::string, std::string, std::string, unsigned, unsigned>());
  module.def("deploy", [](const deploy::Module& deployed, const std::string& name, const std::filesystem::path& folder,
                          const deploy::Destination& destination, bool isStatic, const client::CompileRequest& settings,
                          const nb::object& listener) {
    client::PlanSource plans(settings, observerOf(listener));
    const nb::gil_scoped_release unlocked;
    return deploy::deploy(deployed, {name, folder, destination, isStatic}, plans);
  });
}

}  // namespace sol::python
