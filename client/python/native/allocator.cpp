#include "client/python/native/allocator.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <numeric>

#include "client/python/native/bindings.h"

namespace sol::python {
namespace {

namespace nb = nanobind;

nb::object tupleOf(const std::vector<int64_t>& numbers) {
  nb::object tuple = nb::steal(PyTuple_New(std::ssize(numbers)));
  if (!tuple.is_valid()) throw nb::python_error();
  for (Py_ssize_t i = 0; i < std::ssize(numbers); ++i)
    PyTuple_SET_ITEM(tuple.ptr(), i, nb::int_(numbers[i]).release().ptr());
  return tuple;
}

nb::object fetch(const Resident& resident, const Allocator& allocate) {
  const Layout& layout = resident.layout;
  nb::object tensor = allocate(layout);
  const std::optional<SolView> view = viewTensor(tensor);
  if (!view) fail(SOL_UNSUPPORTED, "the framework made an output that is not in the host's memory");
  if (const nb::gil_scoped_release unlocked; view->data != nullptr) {
    const client::Device::Lock lock = resident.device->lock();
    resident.device->download(
        view->data, resident.memory.get(),
        std::accumulate(layout.shape.begin(), layout.shape.end(), int64_t{bytesOf(layout.dtype)}, std::multiplies<>()));
  }
  return tensor;
}

}  // namespace

nb::object Allocator::operator()(const Layout& layout) const {
  return empty(tupleOf(layout.shape), tupleOf(layout.strides), dtypes[static_cast<size_t>(layout.dtype)]);
}

void bindAllocator(nb::module_& module) {
  nb::class_<ZeroCopy>(module, "ZeroCopy")
      .def(nb::init<DlpackDevice, nb::callable, nb::callable, std::set<size_t>, nb::dict, bool>());
  nb::class_<Residency>(module, "Residency").def(nb::init<nb::callable, nb::callable, std::set<int32_t>>());
  nb::class_<Allocator>(module, "Allocator")
      .def(nb::init<nb::callable, nb::tuple, std::optional<ZeroCopy>, std::optional<Residency>>(), nb::arg(), nb::arg(),
           nb::arg("zero_copy") = nb::none(), nb::arg("residency") = nb::none());
  nb::class_<Resident>(module, "Resident")
      .def_prop_ro("layout",
                   [](const Resident& self) {
                     return std::tuple(self.layout.shape, self.layout.strides, static_cast<int>(self.layout.dtype));
                   })
      .def("serves", [](const Resident& self, const client::Executable& plan) { return self.device == &plan.device(); })
      .def("fetch", fetch);
}

}  // namespace sol::python
