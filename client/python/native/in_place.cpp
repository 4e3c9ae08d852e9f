#include "client/python/native/in_place.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <bit>

#include "client/daemon.h"
#include "client/in_place.h"
#include "client/python/native/tensors.h"

namespace sol::python {
namespace {

namespace nb = nanobind;
using client::InPlace;
using client::TensorView;

// Kernels load vectors of this many bytes.
constexpr uintptr_t kAlignment = 16;

// What the framework does for a plan on one of its devices.
struct Lender {
  Place place;
  Allocator allocate;
  nb::callable bring;   // Copies a tensor to fresh memory there, with the same strides.
  nb::callable stream;  // The current one, as a number.
};

// One call's way through the stages of a plan.
struct Stay {
  std::optional<TensorView> viewOf(nb::handle tensor) const {
    const std::optional<TensorView> view = viewTensor(tensor, lender.place);
    return view ? view : viewTensor(tensor);
  }

  bool fits(size_t buffer, nb::handle tensor) const {
    const std::optional<TensorView> view = viewOf(tensor);
    return view && plan->fits(buffer, *view, sizes);
  }

  void* addressOf(nb::handle tensor) const {
    const std::optional<TensorView> view = viewTensor(tensor, lender.place);
    if (!view) fail(SOL_UNSUPPORTED, "the framework made a tensor that is not on the plan's device");
    return view->data;
  }

  // Those that kernels cannot read where they are get copies, which `held` keeps.
  std::vector<void*> addressesOf(size_t stage, const nb::list& inputs, nb::list& held) const {
    std::vector<void*> addresses;
    for (const uint32_t buffer : plan->stages().at(stage).inputs) {
      const nb::object tensor = inputs[addresses.size()];
      const std::optional<TensorView> there = viewTensor(tensor, lender.place);
      const std::optional<TensorView> view = there ? there : viewTensor(tensor);
      if (!view || !plan->fits(buffer, *view, sizes)) fail(SOL_INVALID, "a tensor does not fit buffer {}", buffer);
      if (std::ranges::count(view->shape, 0) > 0) {
        addresses.push_back(nullptr);
      } else if (there && std::bit_cast<uintptr_t>(view->data) % kAlignment == 0) {
        addresses.push_back(view->data);
      } else {
        const nb::object copy = lender.bring(tensor);
        held.append(copy);
        addresses.push_back(addressOf(copy));
      }
    }
    return addresses;
  }

  void* currentStream() const { return std::bit_cast<void*>(nb::cast<uintptr_t>(lender.stream())); }

  nb::object run(size_t stage, const nb::list& inputs, const client::Prepared* prepared) {
    nb::list held;
    std::vector<void*> addresses = addressesOf(stage, inputs, held);
    nb::list outputs;
    for (const uint32_t buffer : plan->stages()[stage].outputs) {
      const nb::object tensor = lender.allocate(plan->layout(buffer, sizes));
      outputs.append(tensor);
      addresses.push_back(addressOf(tensor));
    }
    const nb::object arena = lender.allocate({DType::U8, {plan->bytesToLend(stage, sizes)}, {1}});
    void* const base = addressOf(arena);
    void* const stream = currentStream();
    bool finished = false;
    {
      const nb::gil_scoped_release unlocked;
      finished = plan->runIn(stream, stage, sizes, addresses, base, timings ? &*timings : nullptr, prepared);
    }
    return finished ? nb::object(outputs) : nb::none();
  }

  // Values go by their tensors' own addresses, since a copy's may soon be another's.
  client::Prepared prepare(const nb::list& inputs, const std::map<uint32_t, int64_t>& versions,
                           client::Shelf& shelf) const {
    nb::list held;
    const std::vector<void*> addresses = addressesOf(0, inputs, held);
    std::vector<std::string> names;
    names.reserve(addresses.size());
    for (uint32_t i = 0; i < addresses.size(); ++i) {
      names.push_back(fmt::format("{}@{}", viewOf(inputs[i]).value_or(TensorView{}).data,
                                  versions.contains(i) ? versions.at(i) : 0));
    }
    void* const stream = currentStream();
    const nb::gil_scoped_release unlocked;
    return plan->prepareIn(stream, sizes, addresses, std::move(names), shelf);
  }

  const InPlace* plan;
  Lender lender;
  InPlace::Sizes sizes;
  std::optional<std::vector<client::Timing>> timings;
};

// The inputs at the positions `guests` are on the host, and all others on the device.
std::optional<Stay> begin(const InPlace& plan, const nb::list& inputs, const Lender& lender,
                          const std::set<size_t>& guests) {
  std::vector<TensorView> views;
  views.reserve(inputs.size());
  for (const nb::handle input : inputs) {
    const std::optional<TensorView> view = viewTensor(input, guests.contains(views.size()) ? kHost : lender.place);
    if (!view) return std::nullopt;
    views.push_back(*view);
  }
  std::optional<InPlace::Sizes> sizes = plan.bind(views);
  return sizes ? std::optional(Stay{&plan, lender, std::move(*sizes)}) : std::nullopt;
}

}  // namespace

void bindInPlace(nb::module_& module) {
  nb::class_<Lender>(module, "Lender").def(nb::init<Place, Allocator, nb::callable, nb::callable>());
  nb::class_<Stay>(module, "Stay")
      .def("fits", &Stay::fits)
      .def("blank",
           [](const Stay& self, size_t buffer) { return self.lender.allocate(self.plan->layout(buffer, self.sizes)); })
      .def("run", &Stay::run, nb::arg(), nb::arg(), nb::arg("prepared") = nb::none())
      .def("prepare", &Stay::prepare)
      .def_rw("timings", &Stay::timings);
  nb::class_<InPlace, client::Executable>(module, "InPlace")
      .def("__init__", [](InPlace* self, const client::Compiled& compiled,
                          uint32_t device) { new (self) InPlace(compiled.executable, device); })
      .def("stay", begin, nb::keep_alive<0, 1>());
}

}  // namespace sol::python
