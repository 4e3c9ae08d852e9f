#include "client/python/native/execution.h"

#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <numeric>

#include "client/daemon.h"
#include "client/python/native/tensors.h"
#include "sdk/error.h"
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

// Also appends its address.
nb::object allocateOne(const client::Layout& layout, nb::handle allocate, std::vector<void*>& addresses) {
  nb::object tensor = nb::isinstance<Allocator>(allocate)
                          ? nb::cast<const Allocator&>(allocate)(layout)
                          : allocate(layout.shape, layout.strides, static_cast<int>(layout.dtype));
  const std::optional<client::TensorView> view = viewTensor(tensor);
  if (!view) fail(SOL_UNSUPPORTED, "the framework made an output that is not in the host's memory");
  addresses.push_back(view->data);
  return tensor;
}

nb::list allocateOutputs(const Executable& executable, const Executable::Sizes& sizes, nb::handle allocate,
                         std::vector<void*>& addresses) {
  nb::list outputs;
  for (size_t i = 0; i < executable.outputCount(); ++i)
    outputs.append(allocateOne(executable.outputLayout(i, sizes), allocate, addresses));
  return outputs;
}

std::optional<client::Prepared> prepare(const Executable& executable, const nb::list& inputs,
                                        const std::map<uint32_t, int64_t>& versions, client::Shelf& shelf) {
  std::vector<void*> addresses;
  const std::optional<Executable::Sizes> sizes = bind(executable, inputs, addresses);
  if (!sizes) return std::nullopt;
  const nb::gil_scoped_release unlocked;
  return executable.prepare(*sizes, addresses, versions, shelf);
}

nb::object run(const Executable& executable, const nb::list& inputs, nb::handle allocate,
               const client::Prepared* prepared) {
  std::vector<void*> addresses;
  const std::optional<Executable::Sizes> sizes = bind(executable, inputs, addresses);
  if (!sizes) return nb::none();
  const nb::list outputs = allocateOutputs(executable, *sizes, allocate, addresses);
  bool finished = false;
  {
    const nb::gil_scoped_release unlocked;
    finished = executable.run(*sizes, addresses, prepared);
  }
  return finished ? nb::object(outputs) : nb::none();
}

std::vector<client::Timing> profile(const Executable& executable, const nb::list& inputs, nb::handle allocate,
                                    const client::Prepared* prepared) {
  std::vector<void*> addresses;
  const std::optional<Executable::Sizes> sizes = bind(executable, inputs, addresses);
  if (!sizes) fail(SOL_INVALID, "the plan does not hold for these inputs");
  const nb::list outputs = allocateOutputs(executable, *sizes, allocate, addresses);
  const nb::gil_scoped_release unlocked;
  return executable.profile(*sizes, addresses, prepared);
}

int64_t bytesIn(const client::Layout& layout) {
  return std::accumulate(layout.shape.begin(), layout.shape.end(), int64_t{bytesOf(layout.dtype)}, std::multiplies<>());
}

// From this size on, malloc maps a tensor afresh each time, and small pages would cost more than filling them.
void askForHugePages(void* memory, int64_t bytes) {
  constexpr int64_t kAlwaysMapped = 32 << 20;
  constexpr uintptr_t kHugePage = 2U << 20U;
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(memory) % kHugePage);
  const int64_t whole = (bytes - skipped) / static_cast<int64_t>(kHugePage);
  if (bytes >= kAlwaysMapped) madvise(static_cast<char*>(memory) + skipped, whole * kHugePage, MADV_HUGEPAGE);
}

// One call's way through the stages of a plan.
struct Pass {
  bool fits(size_t buffer, nb::handle tensor) const {
    const std::optional<client::TensorView> view = viewTensor(tensor);
    return view && executable->fits(buffer, *view, sizes);
  }

  nb::object blank(size_t buffer, nb::handle allocate) const {
    std::vector<void*> addresses;
    const client::Layout layout = executable->layout(buffer, sizes);
    nb::object tensor = allocateOne(layout, allocate, addresses);
    askForHugePages(addresses.front(), bytesIn(layout));
    return tensor;
  }

  bool run(size_t number, const nb::list& inputs, const nb::dict& outputs, nb::handle allocate) {
    const client::Stage& stage = executable->stages().at(number);
    std::vector<void*> addresses;
    const auto add = [&](size_t buffer, nb::handle tensor) {
      const std::optional<client::TensorView> view = viewTensor(tensor);
      if (!view || !executable->fits(buffer, *view, sizes))
        fail(SOL_INVALID, "a tensor does not fit buffer {}", buffer);
      addresses.push_back(view->data);
    };
    for (size_t i = 0; i < stage.inputs.size(); ++i) add(stage.inputs[i], inputs[i]);
    for (const uint32_t buffer : stage.outputs) add(buffer, outputs[nb::int_(buffer)]);
    std::vector<void*> base;
    const nb::object arena = allocateOne(
        {DType::U8, {std::max<int64_t>(sizes[stage.arenaBytes], bytesOf(DType::F64))}, {1}}, allocate, base);
    const nb::gil_scoped_release unlocked;
    return executable->runStage(number, sizes, addresses, base.front(), timings ? &*timings : nullptr);
  }

  const Executable* executable;
  Executable::Sizes sizes;
  std::optional<std::vector<client::Timing>> timings;
};

std::optional<Pass> begin(const Executable& executable, const nb::list& inputs) {
  std::vector<void*> addresses;
  std::optional<Executable::Sizes> sizes = bind(executable, inputs, addresses);
  return sizes ? std::optional(Pass{&executable, std::move(*sizes)}) : std::nullopt;
}

void bindStages(nb::module_& module) {
  using client::Gradient;
  using client::Seed;
  using client::Stage;
  nb::class_<Seed>(module, "Seed")
      .def_ro("output", &Seed::output)
      .def_ro("cotangent", &Seed::cotangent)
      .def_ro("presence", &Seed::presence);
  nb::class_<Gradient>(module, "Gradient")
      .def_ro("of", &Gradient::of)
      .def_ro("buffer", &Gradient::buffer)
      .def_ro("sources", &Gradient::sources);
  nb::class_<Stage>(module, "Stage")
      .def_ro("inputs", &Stage::inputs)
      .def_ro("outputs", &Stage::outputs)
      .def_ro("seeds", &Stage::seeds)
      .def_ro("gradients", &Stage::gradients);
  nb::class_<Pass>(module, "Pass")
      .def("fits", &Pass::fits)
      .def("blank", &Pass::blank)
      .def("run", &Pass::run)
      .def("bytes",
           [](const Pass& self, size_t buffer) { return bytesIn(self.executable->layout(buffer, self.sizes)); })
      .def("arena_bytes",
           [](const Pass& self, size_t stage) { return self.sizes[self.executable->stages().at(stage).arenaBytes]; })
      .def("prepared_bytes", [](const Pass& self) { return self.executable->preparedBytes(self.sizes); })
      .def_rw("timings", &Pass::timings);
}

void bindTimings(nb::module_& module) {
  using client::Timing;
  nb::class_<Timing>(module, "Timing")
      .def_ro("kernel", &Timing::kernel)
      .def_ro("seconds", &Timing::seconds)
      .def_ro("operations", &Timing::operations)
      .def_ro("bytes", &Timing::bytes)
      .def_ro("weights", &Timing::weights)
      .def_ro("buffers", &Timing::buffers);
  const auto measure = [](const std::string& runtime, uint32_t threads) {
    const SolCeilings c = Queue(loadRuntime(runtimePath(runtime)), threads).ceilings();
    return std::tuple(c.operations_per_second, c.memory_bytes_per_second, c.cache_bytes_per_second, c.cache_bytes);
  };
  module.def("measure_ceilings", measure, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace

void bindExecutable(nb::module_& module) {
  bindTimings(module);
  bindStages(module);
  nb::class_<Allocator>(module, "Allocator").def(nb::init<nb::callable, nb::tuple>());
  nb::class_<client::Shelf>(module, "Shelf").def(nb::init<>());
  const nb::class_<client::Prepared> opaque(module, "Prepared");
  nb::class_<Executable>(module, "Executable")
      .def("__init__",
           [](Executable* self, const client::Compiled& compiled) { new (self) Executable(compiled.executable); })
      .def("run", run, nb::arg(), nb::arg(), nb::arg("prepared") = nb::none())
      .def("profile", profile, nb::arg(), nb::arg(), nb::arg("prepared") = nb::none())
      .def("prepare", prepare)
      .def_prop_ro("prepared_from", &Executable::preparedFrom)
      .def("begin", begin, nb::keep_alive<0, 1>())
      .def(
          "pass_at",
          [](const Executable& self, const std::vector<int64_t>& dimensions) {
            return Pass{&self, self.sizesAt(dimensions)};
          },
          nb::keep_alive<0, 1>())
      .def_prop_ro("stages", &Executable::stages)
      .def("variables", &Executable::variables)
      .def_prop_ro("threads", &Executable::threads)
      .def_prop_ro("notes", &Executable::notes)
      .def("arena_bytes_at", &Executable::arenaBytesAt)
      .def("arena_bytes", [](const Executable& self, const nb::list& inputs) {
        std::vector<void*> addresses;
        const std::optional<Executable::Sizes> sizes = bind(self, inputs, addresses);
        return sizes ? self.arenaBytes(*sizes) : 0;
      });
}

}  // namespace sol::python
