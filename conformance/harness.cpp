#include "conformance/harness.h"

#include <random>
#include <utility>

#include "ir/plan/flatten.h"
#include "ir/wire/options.h"
#include "ir/wire/serialize.h"
#include "sdk/determinism.h"
#include "support/host/installation.h"

namespace sol::conformance {
namespace {

constexpr unsigned kThreads = 3;
constexpr size_t kGuardBytes = 256;
constexpr char kSpoilt = '\xff';  // NaN, in a float of any width.

std::string symbolOf(size_t kernel) { return fmt::format("kernel{}", kernel); }

// The memory of one run. Each buffer has an allocation of its own, and none lies in the arena.
class GuardedBuffers {
 public:
  GuardedBuffers(const FlatPlan& plan, Queue& queue, const PlanSizes& sizes, bool exact)
      : plan_(plan), queue_(queue), sizes_(sizes), guard_(exact ? 0 : kGuardBytes) {
    for (int i = 0; i < std::ssize(plan.buffers()); ++i) {
      const bool inTexture = plan.buffers()[i].texture >= 0;
      const std::string spoilt(inTexture ? 0 : bytesIn(i) + 2 * guard_, kSpoilt);
      char* const start = static_cast<char*>(memory_.emplace_back(queue.allocate(spoilt.size())).get());
      queue.upload(start, spoilt.data(), spoilt.size());
      addresses_.push_back(inTexture ? nullptr : start + guard_);
    }
  }

  void* const* addresses() const { return addresses_.data(); }

  // Gives each output that may alias an input that input's memory.
  void donate() {
    for (int i = 0; i < std::ssize(plan_.buffers()); ++i) {
      if (const int input = plan_.buffers()[i].alias; input >= 0) addresses_[i] = addresses_[input];
    }
  }

  void write(int buffer, const ir::Tensor& tensor) {
    const auto dtype = static_cast<DType>(plan_.buffers()[buffer].dtype);
    std::string bytes(bytesIn(buffer), '\0');
    forEachElement(buffer, [&](size_t position, size_t offset) {
      const uint64_t bits = tensor.elements[position].bits(dtype);
      std::memcpy(&bytes[offset], &bits, bytesOf(dtype));
    });
    queue_.upload(addresses_[buffer], bytes.data(), bytes.size());
  }

  ir::Tensor read(int buffer) {
    const auto dtype = static_cast<DType>(plan_.buffers()[buffer].dtype);
    std::string bytes(bytesIn(buffer), '\0');
    queue_.download(bytes.data(), addresses_[buffer], bytes.size());
    ir::Tensor tensor{plan_.layoutOf(buffer, sizes_).shape};
    forEachElement(buffer, [&](size_t /*position*/, size_t offset) {
      uint64_t bits = 0;
      std::memcpy(&bits, &bytes[offset], bytesOf(dtype));
      tensor.elements.push_back(ir::Scalar::ofBits(dtype, bits));
    });
    return tensor;
  }

  void checkGuards() {
    std::string found(guard_, '\0');
    for (int i = 0; i < std::ssize(memory_); ++i) {
      for (const size_t offset : {size_t{0}, guard_ + bytesIn(i)}) {
        if (guard_ == 0 || addresses_[i] == nullptr) continue;
        queue_.download(found.data(), static_cast<char*>(memory_[i].get()) + offset, guard_);
        if (found != std::string(guard_, kSpoilt))
          fail(SOL_INTERNAL, "a kernel has written {} buffer {}", offset == 0 ? "before" : "past", i);
      }
    }
  }

 private:
  size_t bytesIn(int buffer) const { return plan_.bytesIn(buffer, sizes_); }

  // With its row-major position, and its offset in memory.
  template <class Visitor>
  void forEachElement(int buffer, const Visitor& visit) const {
    const Layout layout = plan_.layoutOf(buffer, sizes_);
    for (size_t position = 0; position < bytesIn(buffer) / bytesOf(layout.dtype); ++position) {
      size_t offset = 0;
      for (size_t axis = layout.shape.size(), rest = position; axis-- > 0; rest /= layout.shape[axis])
        offset += rest % layout.shape[axis] * layout.strides[axis];
      visit(position, offset * bytesOf(layout.dtype));
    }
  }

  const FlatPlan& plan_;
  Queue& queue_;
  const PlanSizes& sizes_;
  size_t guard_;
  std::vector<DeviceMemory> memory_;
  std::vector<void*> addresses_;
};

}  // namespace

Harness::Harness(Setup setup)
    : setup_(std::move(setup)),
      compiler_(&loadCompiler(setup_.plugin)),
      description_(callPlugin(compiler_->describe, SolBytes{})),
      runtime_(setup_.runtime != nullptr
                   ? setup_.runtime
                   : &loadRuntime(runtimePath(viewOf(description_->getRuntime()), {setup_.plugin.parent_path()}))) {
  if (!setup_.target.empty()) {
    std::vector<std::string> names;
    for (const auto target : description_->getTargets()) {
      if (names.emplace_back(target.getArchitecture()) == setup_.target) device_ = target;
    }
    if (!device_.hasName())
      fail(SOL_INVALID, "the plugin has no target \"{}\"; it has: {}", setup_.target, fmt::join(names, ", "));
    return;
  }
  if (description_->getUsesDriver()) survey_.emplace(surveyDevices(*runtime_));
  const auto devices = (survey_ ? *survey_ : description_)->getDevices();
  if (setup_.index >= devices.size()) fail(SOL_UNAVAILABLE, "the plugin has no device {}", setup_.index);
  device_ = devices[setup_.index];
  if (device_.getUnavailable().size() > 0)
    fail(SOL_UNAVAILABLE, "the device cannot run: {}", viewOf(device_.getUnavailable()));
}

void Harness::writeTarget(wire::Target::Builder out, unsigned determinism) const {
  out.setArchitecture(device_.getArchitecture());
  out.setExtensions(device_.getExtensions());
  out.setThreads(kThreads);
  out.setDeterminism(determinism);
  out.setOptions(setup_.compilerOptions);
}

// A short walk from the heuristic schedule, so that any two knobs may have moved.
std::string Harness::drawSchedule(const ir::Kernel& kernel, const std::vector<int64_t>& sizes, unsigned determinism,
                                  unsigned draw) const {
  using enum wire::SchedulesRequest::Reach;
  if (compiler_->schedules == nullptr) return "";
  std::mt19937 random(draw);
  std::string schedule;
  for (unsigned steps = 1 + draw % 3; steps > 0; --steps) {
    const std::string request = encode<wire::SchedulesRequest>([&](auto out) {
      writeTarget(out.initTarget(), determinism);
      out.setKernel(dataOf(toBytes(kernel)));
      fillList(out.initSizes(sizes.size()), sizes);
      out.setReach(steps == 1 ? LIKELY : NEIGHBOURS);
      out.setAround(schedule);
    });
    const Decoded<wire::Schedules> answer(callPlugin(compiler_->schedules, borrow(request)));
    const auto candidates = vectorOf<std::string>(answer->getCandidates());
    const auto preferred = std::ranges::find_if(
        candidates, [&](const auto& each) { return each.find(setup_.preferred) != std::string::npos; });
    if (!setup_.preferred.empty() && preferred != candidates.end()) return *preferred;
    if (!candidates.empty()) schedule = candidates[random() % candidates.size()];
  }
  return schedule;
}

Built Harness::build(const ir::Graph& graph, ir::LoweringOptions options, unsigned determinism, unsigned draw,
                     const std::vector<int64_t>& sizes) const {
  options.textures = (determinism & kConvNoTextureMemory) == 0;
  Built built{ir::lower(graph, ir::readTraits(*description_, device_), options)};
  const std::vector<ir::Kernel>& kernels = built.plan.kernels;
  built.schedules.resize(kernels.size());
  for (const ir::Step& step : built.plan.steps) {
    if (!step.isLaunch() || draw == 0 || !built.schedules[step.kernel].empty()) continue;
    const auto own = ir::mapped(step.sizes, [&](const ir::Size& size) { return size.evaluate(sizes); });
    built.schedules[step.kernel] = drawSchedule(kernels[step.kernel], own, determinism, draw + step.kernel);
  }
  const std::string request = encode<wire::LinkRequest>([&](auto link) {
    writeTarget(link.initTarget(), determinism);
    auto objects = link.initObjects(kernels.size());
    for (unsigned i = 0; i < objects.size(); ++i) {
      const std::string order = encode<wire::KernelRequest>([&](auto out) {
        writeTarget(out.initTarget(), determinism);
        out.setKernel(dataOf(toBytes(kernels[i])));
        out.setSchedule(built.schedules[i]);
        out.setSymbol(symbolOf(i));
      });
      const Decoded<wire::KernelObject> object(callPlugin(compiler_->compile, borrow(order)));
      objects.set(i, object->getCode());
      built.sources.emplace_back(object->getSource());
    }
  });
  built.code = callPlugin(compiler_->link, borrow(request));
  return built;
}

LoadedKernels Harness::load(const Built& built) const {
  std::vector<std::string> symbols(built.plan.kernels.size());
  for (size_t i = 0; i < symbols.size(); ++i) symbols[i] = symbolOf(i);
  return {*runtime_, built.code, setup_.index, symbols};
}

ir::Outputs Harness::run(const Built& built, const LoadedKernels& kernels, std::span<const ir::Tensor> inputs,
                         const std::vector<int64_t>& symbols) const {
  const FlatPlan plan(flattenPlan(built.plan));
  const PlanSizes sizes = plan.sizesOfSymbols(symbols);
  Queue queue(*runtime_, kThreads, setup_.index);
  GuardedBuffers buffers(plan, queue, sizes, setup_.exact);
  for (int i = 0; i < plan.inputs(); ++i) buffers.write(i, inputs[i]);
  // Odd and even sizes try both of the caller's choices.
  if (symbols.empty() || symbols.front() % 2 != 0) buffers.donate();
  ExecutionContext context(plan, kernels, queue);
  for (const SolStage* stage : {&plan->prepacking, &plan.stages().front()}) {
    if (!context.execute({.stage = stage, .sizes = sizes.data(), .placed = buffers.addresses()})) return std::nullopt;
  }
  std::vector<ir::Tensor> outputs;
  for (const int32_t buffer : plan.items(plan.stages().front().outputs)) outputs.push_back(buffers.read(buffer));
  buffers.checkGuards();
  return outputs;
}

}  // namespace sol::conformance
