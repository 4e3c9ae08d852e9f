#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/set.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>
#include <sys/mman.h>

#include <bit>

#include "client/python/native/allocator.h"
#include "client/python/native/bindings.h"
#include "client/python/native/graphs.h"
#include "client/python/native/library_calls.h"
#include "support/host/installation.h"

namespace sol::python {
namespace {

namespace nb = nanobind;
using client::Executable;
using client::Prepacked;

// A GPU's kernels load vectors of this many bytes.
constexpr uintptr_t kAlignment = 16;

// malloc maps a tensor of 32 MiB or more afresh each time, and faulting in small pages costs more than filling them.
void askForHugePages(void* memory, int64_t bytes) {
  constexpr int64_t kAlwaysMapped = 32 << 20;
  constexpr uintptr_t kHugePage = 2U << 20U;
  const auto skipped = static_cast<int64_t>(-reinterpret_cast<uintptr_t>(memory) % kHugePage);
  const int64_t whole = (bytes - skipped) / static_cast<int64_t>(kHugePage);
  if (bytes >= kAlwaysMapped) madvise(static_cast<char*>(memory) + skipped, whole * kHugePage, MADV_HUGEPAGE);
}

// The tensors of one stage.
struct Operands {
  std::vector<SolView> views;
  std::vector<nb::object> held;  // Whatever the views point into, beside the caller's own tensors.
};

// The state of one call as it goes through the stages of a plan.
class Execution {
 public:
  // Nothing if the plan does not fit these inputs. `seen` gets their views.
  static std::optional<Execution> begin(const Executable& executable, const nb::list& inputs,
                                        const Allocator& allocator, Operands& seen) {
    Execution execution(executable, allocator);
    seen.views.reserve(inputs.size());
    for (const nb::handle input : inputs) {
      const std::optional<SolView> view = execution.viewOf(input, seen);
      const std::optional<ZeroCopy>& zeroCopy = allocator.zeroCopy;
      if (!view || (zeroCopy && view->on_device == zeroCopy->hostInputs.contains(seen.views.size())))
        return std::nullopt;
      seen.views.push_back(*view);
    }
    std::optional<PlanSizes> sizes = executable.bind(seen.views);
    if (!sizes) return std::nullopt;
    execution.sizes_ = std::move(*sizes);
    return execution;
  }

  bool fits(int32_t buffer, nb::handle tensor) const {
    Operands unused;
    const std::optional<SolView> view = viewOf(tensor, unused);
    return view && executable_->fits(buffer, *view, sizes_);
  }

  int64_t bytesIn(int32_t buffer) const { return plan().bytesIn(buffer, sizes_); }
  int64_t arenaBytes(size_t stage) const { return executable_->arenaBytes(stage, sizes_); }
  bool waits() const { return executable_->waitsIn(0, sizes_); }
  bool isOnHost() const { return executable_->memory() == Executable::Memory::Host; }

  // An uninitialized tensor for a buffer. `allocate`, if given, takes a shape, strides and a dtype's number.
  nb::object blank(int32_t buffer, nb::handle allocate) const {
    nb::object tensor = make(plan().layoutOf(buffer, sizes_), allocate);
    if (isOnHost()) askForHugePages(viewOfOwn(tensor).data, bytesIn(buffer));
    return tensor;
  }

  // The forward pass's outputs, for the inputs that begin() has seen. None if a check fails.
  nb::object forward(const nb::list& inputs, Operands& seen, const Prepacked* prepacked, nb::handle given = {}) {
    const std::optional<Residency>& residency = allocator_->residency;
    return runOn(0, inputs, seen, {.prepacked = prepacked}, given, {}, residency ? &residency->outputs : nullptr);
  }

  // Runs a stage. Returns its outputs by buffer, reusing those in `given`. The `resident` ones stay on the device.
  nb::object runStage(size_t stage, const nb::list& inputs, const nb::dict& given, const std::set<int32_t>& resident,
                      nb::handle allocateArena) {
    Operands seen;
    for (const int32_t buffer : plan().items(plan().stages()[stage].inputs))
      seen.views.push_back(requireFit(buffer, inputs[seen.views.size()], seen));
    const nb::object made = runOn(stage, inputs, seen, {}, given, allocateArena, &resident);
    if (made.is_none()) return nb::none();
    nb::dict outputs;
    for (size_t i = 0; const int32_t buffer : plan().items(plan().stages()[stage].outputs))
      outputs[nb::int_(buffer)] = made[i++];
    return outputs;
  }

  // Inputs are identified by their original addresses, since a temporary copy's address may soon be reused.
  Prepacked prepack(const nb::list& inputs, Operands& seen, const std::map<uint32_t, int64_t>& counts,
                    client::PrepackCache& cache) const {
    std::vector<client::InputVersion> versions(seen.views.size());
    for (uint32_t i = 0; i < versions.size(); ++i)
      versions[i] = {seen.views[i].data, counts.contains(i) ? counts.at(i) : 0};
    void* const stream = bringToDevice(inputs, seen);
    const nb::gil_scoped_release unlocked;
    return executable_->prepack(sizes_, seen.views, cache, versions, stream);
  }

  std::optional<std::vector<client::Timing>> timings;  // If it is set, each run appends its launches to it.

 private:
  Execution(const Executable& executable, const Allocator& allocator)
      : executable_(&executable), allocator_(&allocator) {}

  const FlatPlan& plan() const { return executable_->plan(); }

  // A view of the tensor on the device if the plan can use it there, and otherwise on the host.
  std::optional<SolView> viewOf(nb::handle tensor, Operands& operands) const {
    if (const std::optional<ZeroCopy>& zeroCopy = allocator_->zeroCopy) {
      if (std::optional<SolView> there = viewTensor(tensor, zeroCopy->device)) {
        there->on_device = true;
        return there;
      }
    } else if (const std::optional<Residency>& residency = allocator_->residency) {
      tensor = operands.held.emplace_back(residency->unwrap(tensor, nb::find(executable_)));
      if (nb::isinstance<Resident>(tensor)) {
        const auto& resident = nb::cast<const Resident&>(tensor);
        return resident.layout.viewAt(resident.memory.get(), true);
      }
    }
    return viewTensor(tensor);
  }

  SolView requireFit(int32_t buffer, nb::handle tensor, Operands& operands) const {
    const std::optional<SolView> view = viewOf(tensor, operands);
    if (!view || !executable_->fits(buffer, *view, sizes_))
      fail(SOL_INVALID, "a tensor does not fit buffer {}", buffer);
    return *view;
  }

  nb::object make(const Layout& layout, nb::handle allocate) const {
    if (!allocate.is_valid() || allocate.is_none()) return (*allocator_)(layout);
    return allocate(layout.shape, layout.strides, static_cast<int>(layout.dtype));
  }

  SolView viewOfOwn(nb::handle made) const {
    const std::optional<SolView> view = viewTensor(made, allocator_->zeroCopy ? allocator_->zeroCopy->device : kHost);
    if (!view) fail(SOL_UNSUPPORTED, "the framework made a tensor that is not where the plan runs");
    return *view;
  }

  // For a zero-copy plan, copies the inputs that are on the host or misaligned. Returns the framework's stream.
  void* bringToDevice(const nb::list& inputs, Operands& operands) const {
    const std::optional<ZeroCopy>& zeroCopy = allocator_->zeroCopy;
    if (!zeroCopy) return nullptr;
    for (size_t i = 0; i < operands.views.size(); ++i) {
      SolView& view = operands.views[i];

      if (hasNoElements(view)) {
        view.data = nullptr;
      } else if (!view.on_device || std::bit_cast<uintptr_t>(view.data) % kAlignment != 0) {
        view = viewOfOwn(operands.held.emplace_back(zeroCopy->copy(inputs[i])));
      }
    }
    return currentStream();
  }

  void* currentStream() const {
    return allocator_->zeroCopy ? std::bit_cast<void*>(nb::cast<uintptr_t>(allocator_->zeroCopy->stream())) : nullptr;
  }

  Resident allocateResident(int32_t buffer) const {
    const nb::gil_scoped_release unlocked;
    client::Device& device = executable_->device();
    const client::Device::Lock lock = device.lock();
    return {plan().layoutOf(buffer, sizes_), &device, device.heap().allocate(bytesIn(buffer))};
  }

  // As in ZeroCopy::graphs, if this run is to use that.
  nb::object graphOf(size_t stage, const StageCalls& calls) const {
    if (!allocator_->zeroCopy || timings || calls.count == 0 || calls.draws || executable_->waitsIn(stage, sizes_))
      return {};
    const nb::handle graph = PyDict_GetItem(allocator_->zeroCopy->graphs.ptr(), nb::int_(stage).ptr());
    return graph.is_valid() && graphPays(plan(), plan().stages()[stage], calls, sizes_) ? nb::borrow(graph)
                                                                                        : nb::object();
  }

  // The stage's outputs. Those that a library call allocates are None, unless a graph needs their addresses now.
  nb::list placeOutputs(size_t stage, Operands& seen, std::vector<SolView>& views, nb::handle given,
                        const std::set<int32_t>* resident, const std::set<int32_t>& allocatedLater) const {
    nb::list outputs;
    for (const int32_t buffer : plan().items(plan().stages()[stage].outputs)) {
      if (given.is_valid() && nb::borrow<nb::dict>(given).contains(buffer)) {
        const nb::object tensor = given[nb::int_(buffer)];
        views.push_back(requireFit(buffer, tensor, seen));
        outputs.append(tensor);
      } else if (allocatedLater.contains(buffer)) {
        views.emplace_back();
        outputs.append(nb::none());
      } else if (const std::optional<Residency>& residency = allocator_->residency;
                 residency && resident->contains(buffer)) {
        const nb::object place = nb::cast(allocateResident(buffer));
        const auto& made = nb::cast<const Resident&>(seen.held.emplace_back(place));
        views.push_back(made.layout.viewAt(made.memory.get(), true));
        outputs.append(residency->wrap(place));
      } else {
        const nb::object tensor = (*allocator_)(plan().layoutOf(buffer, sizes_));
        views.push_back(viewOfOwn(tensor));
        if (isOnHost()) askForHugePages(views.back().data, bytesIn(buffer));
        outputs.append(tensor);
      }
    }
    return outputs;
  }

  // Runs the stage on the framework's current stream, and fills in the outputs that its calls allocate.
  bool runWithCalls(size_t stage, const Operands& seen, std::span<const SolView> views, Executable::RunOptions options,
                    nb::list& outputs) {
    const std::optional<ZeroCopy>& zeroCopy = allocator_->zeroCopy;
    const std::span buffers = plan().items(plan().stages()[stage].outputs);
    std::set<int32_t> given;
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (!outputs[i].is_none()) given.insert(buffers[i]);
    }
    LibraryCalls calls(plan(), sizes_, zeroCopy ? zeroCopy->device : kHost, std::move(given), draws_);
    options.stream = currentStream();
    options.library = [&](const SolStep& step, std::span<void*> addresses, std::span<const int64_t> numbers) {
      calls.call(step, addresses, numbers);
      if (!zeroCopy || !zeroCopy->waitsForCalls) return;
      const nb::gil_scoped_acquire locked;
      zeroCopy->stream();
    };
    if (const CallSettings settings(isOnHost()); !runAlone(stage, seen, views, options)) return false;
    for (size_t i = 0; i < buffers.size(); ++i) {
      if (outputs[i].is_none()) outputs[i] = calls.take(buffers[i]);
    }
    return true;
  }

  bool runAlone(size_t stage, const Operands& seen, std::span<const SolView> views,
                const Executable::RunOptions& options) const {
    const nb::gil_scoped_release unlocked;
    return executable_->run(stage, sizes_, seen.views, views, options);
  }

  // A list of the outputs. Without `allocateArena`, a plan on the host has an arena of its own.
  nb::object runOn(size_t stage, const nb::list& inputs, Operands& seen, Executable::RunOptions options,
                   nb::handle given, nb::handle allocateArena, const std::set<int32_t>* resident) {
    options.stream = bringToDevice(inputs, seen);
    const StageCalls calls(plan(), plan().stages()[stage]);
    const nb::object graph = graphOf(stage, calls);
    std::vector<SolView> views;
    nb::list outputs = placeOutputs(stage, seen, views, given, resident, graph ? std::set<int32_t>() : calls.allocated);
    if (allocator_->zeroCopy || (allocateArena.is_valid() && isOnHost()))
      options.arena =
          viewOfOwn(seen.held.emplace_back(make({DType::U8, {arenaBytes(stage)}, {1}}, allocateArena))).data;
    if (timings) options.timings = &*timings;
    options.poll = [] {
      const nb::gil_scoped_acquire locked;
      if (PyErr_CheckSignals() != 0) throw nb::python_error();
    };
    client::traffic().libraryCalls += calls.count;
    const auto run = [&] { return runWithCalls(stage, seen, views, options, outputs); };
    if (graph) {
      graph(graphKey(sizes_, seen.views, views, options), nb::cpp_function(run));
      return outputs;
    }
    const bool complete = calls.count > 0 ? run() : runAlone(stage, seen, views, options);
    return complete ? nb::object(outputs) : nb::none();
  }

  const Executable* executable_;
  const Allocator* allocator_;
  PlanSizes sizes_;
  Draws draws_;
};

nb::object run(const Executable& executable, const nb::list& inputs, const Allocator& allocator,
               const Prepacked* prepacked, const std::optional<nb::dict>& given) {
  Operands seen;
  std::optional<Execution> execution = Execution::begin(executable, inputs, allocator, seen);
  return execution ? execution->forward(inputs, seen, prepacked, given ? nb::handle(*given) : nb::handle())
                   : nb::none();
}

std::vector<client::Timing> profile(const Executable& executable, const nb::list& inputs, const Allocator& allocator,
                                    const Prepacked* prepacked) {
  Operands seen;
  std::optional<Execution> execution = Execution::begin(executable, inputs, allocator, seen);
  if (!execution) fail(SOL_INVALID, "the plan does not hold for these inputs");
  const std::vector<client::Timing>& timings = execution->timings.emplace();
  execution->forward(inputs, seen, prepacked);
  return timings;
}

std::optional<Prepacked> prepack(const Executable& executable, const nb::list& inputs, const Allocator& allocator,
                                 const std::map<uint32_t, int64_t>& versions, client::PrepackCache& cache) {
  Operands seen;
  const std::optional<Execution> execution = Execution::begin(executable, inputs, allocator, seen);
  return execution ? std::optional(execution->prepack(inputs, seen, versions, cache)) : std::nullopt;
}

std::optional<Execution> begin(const Executable& executable, const nb::list& inputs, const Allocator& allocator) {
  Operands seen;
  return Execution::begin(executable, inputs, allocator, seen);
}

// As sol/_native.pyi describes them.
auto stagesOf(const Executable& executable) {
  using Buffers = std::vector<int32_t>;
  const FlatPlan& plan = executable.plan();
  const auto listOf = [&](SolList list) { return Buffers(plan.items(list).begin(), plan.items(list).end()); };
  std::vector<std::tuple<Buffers, Buffers, std::vector<std::tuple<int32_t, int32_t, int32_t>>,
                         std::vector<std::tuple<int32_t, int32_t, Buffers>>>>
      stages;
  for (const SolStage& stage : plan.stages()) {
    auto& [inputs, outputs, given, gradients] = stages.emplace_back();
    inputs = listOf(stage.inputs);
    outputs = listOf(stage.outputs);
    for (const auto& each : plan.items<SolOutputGradient>(stage.output_gradients))
      given.emplace_back(each.output, each.buffer, each.presence);
    for (const auto& each : plan.items<SolGradient>(stage.gradients))
      gradients.emplace_back(each.of, each.buffer, listOf(each.sources));
  }
  return stages;
}

std::map<int32_t, int32_t> aliasesOf(const Executable& executable) {
  std::map<int32_t, int32_t> aliases;
  for (int32_t number = 0; const SolBuffer& buffer : executable.plan().buffers()) {
    if (buffer.alias >= 0) aliases[number] = buffer.alias;
    ++number;
  }
  return aliases;
}

std::set<int32_t> allocatedByCalls(const Executable& executable) {
  std::set<int32_t> buffers;
  for (const SolStage& stage : executable.plan().stages())
    buffers.merge(StageCalls(executable.plan(), stage).allocated);
  return buffers;
}

// The bytes of each buffer, of each stage's arena, and of all that is prepacked.
auto bytesAt(const Executable& executable, const std::vector<int64_t>& dimensions) {
  const FlatPlan& plan = executable.plan();
  const PlanSizes sizes = executable.sizesAt(dimensions);
  std::vector<int64_t> buffers(plan.buffers().size());
  for (int32_t i = 0; i < std::ssize(buffers); ++i) buffers[i] = plan.bytesIn(i, sizes);
  std::vector<int64_t> arenas;
  for (const SolStage& stage : plan.stages()) arenas.push_back(sizes[stage.arena_bytes]);
  return std::tuple(std::move(buffers), std::move(arenas), executable.prepackedBytes(sizes));
}

// The buffers of each step that prepacks frozen weights. Its result comes last.
std::vector<std::vector<int32_t>> prepackingOf(const Executable& executable) {
  const FlatPlan& plan = executable.plan();
  std::vector<std::vector<int32_t>> found;
  for (const SolStep& step : plan.items<SolStep>(plan->prepacking.steps))
    found.emplace_back(plan.items(step.buffers).begin(), plan.items(step.buffers).end());
  return found;
}

void bindTimings(nb::module_& module) {
  using client::Timing;
  nb::class_<Timing>(module, "Timing")
      .def_ro("kernel", &Timing::kernel)
      .def_ro("function", &Timing::function)
      .def_ro("seconds", &Timing::seconds)
      .def_ro("operations", &Timing::operations)
      .def_ro("bytes", &Timing::bytes)
      .def_ro("weights", &Timing::weights)
      .def_ro("buffers", &Timing::buffers)
      .def_ro("outputs", &Timing::outputs);
  const auto measure = [](const std::string& runtime, uint32_t threads) {
    const SolCeilings c = Queue(loadRuntime(runtimePath(runtime)), threads).ceilings();
    return std::tuple(c.operations_per_second, c.memory_bytes_per_second, c.cache_bytes_per_second, c.cache_bytes);
  };
  module.def("measure_ceilings", measure, nb::call_guard<nb::gil_scoped_release>());
}

}  // namespace

void bindExecution(nb::module_& module) {
  bindTimings(module);
  nb::class_<client::PrepackCache>(module, "PrepackCache").def(nb::init<>());
  const nb::class_<Prepacked> opaque(module, "Prepacked");
  nb::class_<Execution>(module, "Execution")
      .def("fits", &Execution::fits)
      .def("blank", &Execution::blank, nb::arg(), nb::arg("allocate") = nb::none())
      .def("run", &Execution::runStage, nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("bytes", &Execution::bytesIn)
      .def("waits", &Execution::waits)
      .def("arena_bytes", &Execution::arenaBytes)
      .def_prop_ro("is_on_host", &Execution::isOnHost)
      .def_rw("timings", &Execution::timings);
  using enum Executable::Memory;
  nb::class_<Executable>(module, "Executable")
      .def("run", run, nb::arg(), nb::arg(), nb::arg("prepacked") = nb::none(), nb::arg("given") = nb::none())
      .def("profile", profile, nb::arg(), nb::arg(), nb::arg("prepacked") = nb::none())
      .def("prepack", prepack)
      .def("begin", begin, nb::keep_alive<0, 1>(), nb::keep_alive<0, 3>())
      .def("bytes_at", bytesAt)
      .def("steps_at", [](const Executable& self,
                          const std::vector<int64_t>& dimensions) { return self.steps(self.sizesAt(dimensions)); })
      .def("variables", &Executable::variables)
      .def(
          "copy_costs",
          [](const Executable& self) {
            const client::CopyCosts costs = self.copyCosts();
            return std::tuple(costs.checksumBytes, costs.checksumSeconds, costs.copiedBytes);
          },
          nb::call_guard<nb::gil_scoped_release>())
      .def_prop_ro("is_on_host", [](const Executable& self) { return self.memory() == Host; })
      .def_prop_ro("copies", [](const Executable& self) { return self.memory() == Copied; })
      .def_prop_ro("prepacked_from", &Executable::prepackedFrom)
      .def_prop_ro("prepacking", prepackingOf)
      .def_prop_ro("aliases", aliasesOf)
      .def_prop_ro("allocated_by_calls", allocatedByCalls)
      .def_prop_ro("stages", stagesOf)
      .def_prop_ro("threads", &Executable::threads)
      .def_prop_ro("notes", &Executable::notes);
}

}  // namespace sol::python
