#include "tests/unit/devices/compiled.h"

#include <dlfcn.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cmath>
#include <deque>
#include <utility>

#include "ir/plan/flatten.h"
#include "ir/wire/options.h"
#include "ir/wire/serialize.h"
#include "runtime/host/batch.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/wire.h"
#include "support/os/descriptor.h"

namespace sol::ir {
namespace {

const SolCompilerPlugin& plugin() { return loadCompiler(CPU_PLUGIN); }

Decoded<wire::Description> description() {
  return Decoded<wire::Description>(callPlugin(plugin().describe, SolBytes{}));
}

Plan planOf(const Graph& graph, const Build& build) {
  DeviceTraits traits = readTraits(*description());
  traits.pairsBFloat = build.pairs;
  return lower(graph, traits, build.options);
}

Kernel lastKernel(const Graph& graph, const Build& build) {
  const Plan plan = planOf(graph, build);
  return plan.kernels.at(plan.steps.back().kernel);
}

void writeTarget(wire::Target::Builder out, const Build& build) {
  out.setArchitecture(build.architecture);
  out.setThreads(build.threads);
  out.setDeterminism(build.determinism);
  out.setExtensions(build.pairs ? "bf16" : "");
}

Decoded<wire::KernelObject> objectOf(const Kernel& kernel, const Build& build, const std::string& symbol) {
  const std::string order = encode<wire::KernelRequest>([&](auto out) {
    writeTarget(out.initTarget(), build);
    out.setKernel(dataOf(toBytes(kernel)));
    out.setSchedule(build.schedule);
    out.setSymbol(symbol);
  });
  return Decoded<wire::KernelObject>(callPlugin(plugin().compile, borrow(order)));
}

std::string codeOf(const std::vector<Kernel>& kernels, const Build& build) {
  const std::string request = encode<wire::LinkRequest>([&](auto link) {
    writeTarget(link.initTarget(), build);
    auto objects = link.initObjects(kernels.size());
    for (unsigned i = 0; i < objects.size(); ++i)
      objects.set(i, objectOf(kernels[i], build, fmt::format("kernel{}", i))->getCode());
  });
  return callPlugin(plugin().link, borrow(request));
}

class LoadedKernel {
 public:
  LoadedKernel(const Kernel& kernel, const Build& build)
      : image_(sealedFile(codeOf({kernel}, build))),
        library_(dlopen(fmt::format("/proc/self/fd/{}", image_.get()).c_str(), RTLD_NOW), dlclose) {}

  SolEntry entry(const std::string& suffix) const {
    return reinterpret_cast<SolEntry>(dlsym(library_.get(), ("kernel0" + suffix).c_str()));
  }

  // The tasks, and the bytes of scratch memory for each.
  std::array<int64_t, 2> grid(const std::vector<int64_t>& sizes) const {
    std::array<int64_t, 2> answer{};
    void* const buffer = answer.data();
    entry(SOL_GRID_SUFFIX)(&buffer, sizes.data(), 0, nullptr);
    return answer;
  }

 private:
  Descriptor image_;
  std::unique_ptr<void, int (*)(void*)> library_;
};

class FencedTensor {
 public:
  FencedTensor(Layout layout, bool fenceAtEnd) : layout_(std::move(layout)) {
    const auto page = static_cast<size_t>(getpagesize());
    for (const int64_t size : layout_.shape) count_ *= size;
    const size_t bytes = count_ * bytesOf(layout_.dtype);
    length_ = (bytes / page + 3) * page;
    mapping_ = static_cast<char*>(mmap(nullptr, length_, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(mapping_ + page, length_ - 2 * page, PROT_READ | PROT_WRITE);
    std::memset(mapping_ + page, 0x7f, length_ - 2 * page);
    data_ = fenceAtEnd ? mapping_ + length_ - page - bytes : mapping_ + page;
  }
  FencedTensor(const FencedTensor&) = delete;
  FencedTensor& operator=(const FencedTensor&) = delete;
  ~FencedTensor() { munmap(mapping_, length_); }

  SolView view() const { return layout_.viewAt(data_); }

  void write(const Tensor& tensor) {
    for (int64_t i = 0; i < count_; ++i) {
      const uint64_t bits = tensor.elements[i].bits(layout_.dtype);
      std::memcpy(address(i), &bits, bytesOf(layout_.dtype));
    }
  }

  // Floats become NaN.
  void spoil() {
    const DType dtype = layout_.dtype;
    if (isFloat(dtype)) write({layout_.shape, std::vector(count_, Scalar::ofReal(dtype, NAN))});
  }

  Tensor read() const {
    Tensor tensor{layout_.shape, {}};
    for (int64_t i = 0; i < count_; ++i) {
      uint64_t bits = 0;
      std::memcpy(&bits, address(i), bytesOf(layout_.dtype));
      tensor.elements.push_back(Scalar::ofBits(layout_.dtype, bits));
    }
    return tensor;
  }

 private:
  char* address(int64_t position) const {
    int64_t offset = 0;
    for (size_t axis = layout_.shape.size(); axis-- > 0; position /= layout_.shape[axis]) {
      offset += position % layout_.shape[axis] * layout_.strides[axis];
    }
    return data_ + offset * bytesOf(layout_.dtype);
  }

  Layout layout_;
  int64_t count_ = 1;
  size_t length_;
  char* mapping_;
  char* data_;
};

// Adds the graph's inputs to `tensors`.
std::optional<PlanSizes> bindInputs(const client::Executable& executable, const Graph& graph,
                                    std::span<const Tensor> inputs, bool fenceAtEnd,
                                    std::deque<FencedTensor>& tensors) {
  std::vector<SolView> views;
  for (size_t i = 0; i < graph.inputs().size(); ++i) {
    const Port& port = graph.inputs()[i];
    Layout layout{graph[port.node].type.dtype, inputs[i].shape, inputs[i].shape};
    int64_t stride = 1;
    for (auto axis = port.order.rbegin(); axis != port.order.rend(); ++axis) {
      layout.strides[*axis] = std::exchange(stride, stride * layout.shape[*axis]);
    }
    tensors.emplace_back(layout, fenceAtEnd).write(inputs[i]);
    views.push_back(tensors.back().view());
  }
  return executable.bind(views);
}

}  // namespace

std::vector<std::string> hostArchitectures(bool withByteExtensions) {
  std::vector<std::string> names = vectorOf<std::string>(description()->getDevices()[0].getRuns());
  const auto extends = [](const std::string& name) {
    return name.ends_with("vnni") || name == "i8mm" || name == "dotprod";
  };
  if (!withByteExtensions) std::erase_if(names, extends);
  return names;
}

bool hostHasPairs() { return description()->getPairsBFloat(); }

std::vector<std::string> sourcesOf(const Graph& graph, const Build& build) {
  std::vector<std::string> sources;
  for (const Kernel& kernel : planOf(graph, build).kernels)
    sources.emplace_back(objectOf(kernel, build, "kernel")->getSource());
  return sources;
}

std::vector<std::string> candidatesOf(const Graph& graph, const Build& build, wire::SchedulesRequest::Reach reach) {
  const std::string request = encode<wire::SchedulesRequest>([&](auto out) {
    writeTarget(out.initTarget(), build);
    out.setKernel(dataOf(toBytes(lastKernel(graph, build))));
    out.setReach(reach);
  });
  return vectorOf<std::string>(
      Decoded<wire::Schedules>(callPlugin(plugin().schedules, borrow(request)))->getCandidates());
}

int64_t tasksOf(const Graph& graph, const Build& build) {
  return LoadedKernel(lastKernel(graph, build), build).grid({})[0];
}

// All inputs are zeros, and the output is NaN until a task writes it.
std::vector<std::vector<int64_t>> writesOfTasks(const Graph& graph, const Build& build,
                                                const std::vector<int64_t>& sizes) {
  const Kernel kernel = lastKernel(graph, build);
  const LoadedKernel loaded(kernel, build);
  const auto elementsOf = [&](const Port& port) { return product(kernel[port.node].type.shape).evaluate(sizes); };
  std::vector<double> zeros(std::ranges::max(mapped(kernel.inputs(), elementsOf)));
  std::vector<float> output(elementsOf(kernel.outputs().front()), NAN);
  std::vector<void*> buffers(kernel.inputs().size(), zeros.data());
  buffers.push_back(output.data());
  const auto [tasks, scratchBytes] = loaded.grid(sizes);
  std::vector<char> scratch(scratchBytes);
  std::vector<std::vector<int64_t>> writes(tasks);
  for (int64_t task = 0; task < tasks; ++task) {
    loaded.entry("")(buffers.data(), sizes.data(), task, scratch.data());
    for (int64_t i = 0; i < std::ssize(output); ++i) {
      if (!std::isnan(std::exchange(output[i], NAN))) writes[task].push_back(i);
    }
  }
  return writes;
}

std::string compileForCpu(const Graph& graph, const Build& build) {
  const Plan plan = planOf(graph, build);
  std::vector<std::string> symbols(plan.kernels.size());
  for (size_t i = 0; i < symbols.size(); ++i) symbols[i] = fmt::format("kernel{}", i);
  return encode<wire::Executable>([&](auto out) {
    out.setPlan(dataOf(flattenPlan(plan)));
    out.setRuntime("cpu");
    out.setThreads(build.threads);
    fillList(out.initSymbols(symbols.size()), symbols);
    out.setCode(dataOf(codeOf(plan.kernels, build)));
  });
}

Outputs runCompiled(const client::Executable& executable, const Graph& graph, std::span<const Tensor> inputs,
                    bool fenceAtEnd) {
  std::deque<FencedTensor> tensors;
  const auto sizes = bindInputs(executable, graph, inputs, fenceAtEnd, tensors);
  if (!sizes) return std::nullopt;
  const FlatPlan& plan = executable.plan();
  for (const int32_t buffer : plan.items(plan.stages().front().outputs))
    tensors.emplace_back(plan.layoutOf(buffer, *sizes), fenceAtEnd);
  std::vector<SolView> views(tensors.size());
  std::ranges::transform(tensors, views.begin(), &FencedTensor::view);
  if (!executable.run(0, *sizes, std::span(views).first(plan.inputs()), std::span(views).subspan(plan.inputs())))
    return std::nullopt;
  std::vector<Tensor> outputs;
  for (size_t i = inputs.size(); i < tensors.size(); ++i) outputs.push_back(tensors[i].read());
  return outputs;
}

Outputs runStages(const client::Executable& executable, const Derivative& derivative, std::span<const Tensor> inputs,
                  int first, bool fenceAtEnd) {
  std::deque<FencedTensor> tensors;
  const auto sizes = bindInputs(executable, derivative.forward, inputs, fenceAtEnd, tensors);
  if (!sizes) return std::nullopt;
  const FlatPlan& plan = executable.plan();
  const auto buffer = [&](size_t number) -> FencedTensor& {
    while (tensors.size() <= number)
      tensors.emplace_back(plan.layoutOf(static_cast<int32_t>(tensors.size()), *sizes), fenceAtEnd).spoil();
    return tensors[number];
  };
  const size_t results = derivative.forward.outputs().size();
  std::vector<Tensor> outputs(derivative.graph.outputs().size());
  for (int number = 0; number < std::ssize(plan.stages()); ++number) {
    const SolStage& stage = plan.stages()[number];
    for (const SolOutputGradient& slot : plan.items<SolOutputGradient>(stage.output_gradients)) {
      const OutputGradient& given =
          *std::ranges::find(derivative.outputGradients, slot.output, &OutputGradient::output);
      buffer(slot.buffer).write(inputs[given.buffer]);
      if (slot.presence >= 0) buffer(slot.presence).write(inputs[given.presence]);
    }
    if (number > 0 && number <= first) continue;
    const auto viewsOf = [&](SolList buffers) {
      std::vector<SolView> views;
      for (const int32_t each : plan.items(buffers)) views.push_back(buffer(each).view());
      return views;
    };
    FencedTensor arena({DType::F32, {(*sizes)[stage.arena_bytes] / 4 + 16}, {1}}, false);
    arena.spoil();
    if (!executable.run(number, *sizes, viewsOf(stage.inputs), viewsOf(stage.outputs), {.arena = arena.view().data}))
      return std::nullopt;
    for (const SolGradient& gradient : plan.items<SolGradient>(stage.gradients)) {
      const auto place = std::ranges::find(derivative.gradients, gradient.of, &Gradient::of);
      outputs.at(results + (place - derivative.gradients.begin())) = buffer(gradient.buffer).read();
    }
  }
  for (size_t i = 0; i < results; ++i) outputs[i] = buffer(derivative.forward.inputs().size() + i).read();
  return outputs;
}

}  // namespace sol::ir
