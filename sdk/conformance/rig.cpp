#include "sdk/conformance/rig.h"

#include <algorithm>
#include <cmath>
#include <random>
#include <utility>

#include "ir/plan_wire.h"
#include "ir/serialize.h"
#include "sdk/determinism.h"
#include "sdk/installation.h"

namespace sol::conformance {
namespace {

constexpr unsigned kThreads = 3;
constexpr size_t kGuardBytes = 256;
constexpr char kSpoilt = '\xff';  // NaN, in a float of any width.

std::string symbolOf(size_t kernel) { return fmt::format("kernel{}", kernel); }

// One run of a plan. No two buffers share memory.
class Execution {
 public:
  Execution(const Built& built, const Module& module, Queue& queue, const std::vector<int64_t>& sizes, bool exact)
      : plan_(built.plan), module_(module), queue_(queue), sizes_(sizes), guard_(exact ? 0 : kGuardBytes) {
    for (const ir::Image& image : plan_.images)
      images_.push_back(
          queue.allocateImage(image.width.evaluate(sizes), image.height.evaluate(sizes), bytesOf(image.dtype)));
    for (int i = 0; i < std::ssize(plan_.buffers); ++i) {
      const std::string spoilt(plan_.buffers[i].image < 0 ? bytesIn(i) + 2 * guard_ : 0, kSpoilt);
      char* const start = static_cast<char*>(memory_.emplace_back(queue.allocate(spoilt.size())).get());
      queue.upload(start, spoilt.data(), spoilt.size());
      addresses_.push_back(plan_.buffers[i].image < 0 ? start + guard_
                                                      : static_cast<char*>(images_[plan_.buffers[i].image].get()));
    }
  }

  void write(int buffer, const ir::Tensor& tensor) {
    const DType dtype = plan_.buffers[buffer].type.dtype;
    std::string bytes(bytesIn(buffer), '\0');
    forEachElement(buffer, [&](size_t position, size_t offset) {
      const uint64_t bits = tensor.elements[position].bits(dtype);
      std::memcpy(&bytes[offset], &bits, bytesOf(dtype));
    });
    queue_.upload(addresses_[buffer], bytes.data(), bytes.size());
  }

  ir::Tensor read(int buffer) {
    const DType dtype = plan_.buffers[buffer].type.dtype;
    std::string bytes(bytesIn(buffer), '\0');
    queue_.download(bytes.data(), addresses_[buffer], bytes.size());
    ir::Tensor tensor{valuesOf(plan_.buffers[buffer].type.shape)};
    forEachElement(buffer, [&](size_t /*position*/, size_t offset) {
      uint64_t bits = 0;
      std::memcpy(&bits, &bytes[offset], bytesOf(dtype));
      tensor.elements.push_back(ir::Scalar::ofBits(dtype, bits));
    });
    return tensor;
  }

  // False if a check fails.
  bool run(std::span<const ir::Step> steps) {
    for (auto step = steps.begin(); step != steps.end(); ++step) {
      if (const auto* launch = std::get_if<ir::Launch>(&*step)) {
        std::vector<void*> buffers;
        buffers.reserve(launch->buffers.size());
        for (const int buffer : launch->buffers) buffers.push_back(addresses_[buffer]);
        queue_.launch(module_.find(symbolOf(launch->kernel).c_str()), buffers, valuesOf(launch->sizes));
      } else if (const auto* loop = std::get_if<ir::Repeat>(&*step)) {
        for (int64_t row = 0; row < plan_.buffers[loop->sequence].type.shape.front().evaluate(sizes_); ++row) {
          addresses_[loop->state] = addresses_[row == 0 ? loop->initial : loop->next];
          addresses_[loop->item] = addresses_[loop->sequence] + row * bytesIn(loop->item);
          addresses_[loop->next] = addresses_[loop->result] + row * bytesIn(loop->next);
          run({step + 1, static_cast<size_t>(loop->steps)});
        }
        step += loop->steps;
      } else if (read(std::get<ir::Check>(*step).buffer).elements.front().integer == 0) {
        return false;
      }
    }
    return true;
  }

  void checkGuards() {
    std::string found(guard_, '\0');
    for (int i = 0; i < std::ssize(plan_.buffers); ++i) {
      for (const size_t offset : {size_t{0}, guard_ + bytesIn(i)}) {
        if (guard_ == 0 || plan_.buffers[i].image >= 0) continue;
        queue_.download(found.data(), static_cast<char*>(memory_[i].get()) + offset, guard_);
        if (found != std::string(guard_, kSpoilt))
          fail(SOL_INTERNAL, "a kernel has written {} buffer {}", offset == 0 ? "before" : "past", i);
      }
    }
  }

 private:
  std::vector<int64_t> valuesOf(const ir::Shape& shape) const {
    std::vector<int64_t> values;
    for (const ir::Size& size : shape) values.push_back(size.evaluate(sizes_));
    return values;
  }

  size_t bytesIn(int buffer) const {
    const ir::Type& type = plan_.buffers[buffer].type;
    return product(type.shape).evaluate(sizes_) * bytesOf(type.dtype);
  }

  // With its row-major position, and its offset in memory.
  template <class Visit>
  void forEachElement(int number, const Visit& visit) const {
    const ir::Buffer& buffer = plan_.buffers[number];
    const std::vector<int64_t> shape = valuesOf(buffer.type.shape);
    std::vector<size_t> strides(shape.size());
    size_t stride = bytesOf(buffer.type.dtype);
    for (auto axis = buffer.order.rbegin(); axis != buffer.order.rend(); ++axis)
      strides[*axis] = std::exchange(stride, stride * shape[*axis]);
    for (size_t position = 0; position < stride / bytesOf(buffer.type.dtype); ++position) {
      size_t offset = 0;
      for (size_t axis = shape.size(), rest = position; axis-- > 0; rest /= shape[axis])
        offset += rest % shape[axis] * strides[axis];
      visit(position, offset);
    }
  }

  const ir::Plan& plan_;
  const Module& module_;
  Queue& queue_;
  const std::vector<int64_t>& sizes_;
  size_t guard_;
  std::vector<DeviceMemory> images_;
  std::vector<DeviceMemory> memory_;
  std::vector<char*> addresses_;
};

}  // namespace

std::filesystem::path pluginNamed(const std::string& name) {
  if (name.find('/') != std::string::npos) return std::filesystem::absolute(name);
  for (const auto& folder : pluginFolders()) {
    if (auto path = folder / fmt::format("sol_device_{}.so", name); std::filesystem::exists(path)) return path;
  }
  fail(SOL_UNAVAILABLE, "no plugin folder has sol_device_{}.so", name);
}

Rig::Rig(Setup setup)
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

void Rig::writeTarget(wire::Target::Builder out, unsigned determinism) const {
  out.setArchitecture(device_.getArchitecture());
  out.setExtensions(device_.getExtensions());
  out.setThreads(kThreads);
  out.setDeterminism(determinism);
  out.setOptions(setup_.compilerOptions);
}

std::vector<std::string> Rig::rivalsOf(const ir::Kernel& kernel, const std::vector<int64_t>& sizes,
                                       unsigned determinism, const std::string& schedule,
                                       wire::SchedulesRequest::Reach reach) const {
  if (compiler_->schedules == nullptr) return {};
  const std::string request = encode<wire::SchedulesRequest>([&](auto out) {
    writeTarget(out.initTarget(), determinism);
    out.setKernel(dataOf(toBytes(kernel)));
    fillList(out.initSizes(sizes.size()), sizes);
    out.setReach(reach);
    out.setAround(schedule);
  });
  return vectorOf<std::string>(
      Decoded<wire::Schedules>(callPlugin(compiler_->schedules, borrow(request)))->getCandidates());
}

// A short walk from the heuristic schedule, so that any two knobs may have moved.
std::string Rig::drawSchedule(const ir::Kernel& kernel, const std::vector<int64_t>& sizes, unsigned determinism,
                              unsigned draw) const {
  using enum wire::SchedulesRequest::Reach;
  std::mt19937 random(draw);
  std::string schedule;
  for (unsigned steps = 1 + draw % 3; steps > 0; --steps) {
    const std::vector<std::string> rivals =
        rivalsOf(kernel, sizes, determinism, schedule, steps == 1 ? LIKELY : NEIGHBOURS);
    const auto preferred = std::ranges::find_if(
        rivals, [&](const auto& each) { return each.find(setup_.preferred) != std::string::npos; });
    if (!setup_.preferred.empty() && preferred != rivals.end()) return *preferred;
    if (!rivals.empty()) schedule = rivals[random() % rivals.size()];
  }
  return schedule;
}

Built Rig::build(const ir::Graph& graph, ir::LoweringOptions options, unsigned determinism, unsigned draw,
                 const std::vector<int64_t>& sizes) const {
  const Chooser drawn = [&](const ir::Kernel& kernel, const std::vector<int64_t>& own, int number) {
    return drawSchedule(kernel, own, determinism, draw + number);
  };
  return build(graph, std::move(options), determinism, draw == 0 ? Chooser() : drawn, sizes);
}

Built Rig::build(const ir::Graph& graph, ir::LoweringOptions options, unsigned determinism, const Chooser& choose,
                 const std::vector<int64_t>& sizes) const {
  options.images = (determinism & kConvNoTextureMemory) == 0;
  Built built{ir::lower(graph, ir::readTraits(*description_, device_), options)};
  const std::vector<ir::Kernel>& kernels = built.plan.kernels;
  built.schedules.resize(kernels.size());
  for (const ir::Step& step : built.plan.steps) {
    const auto* launch = std::get_if<ir::Launch>(&step);
    if (launch == nullptr || !choose || !built.schedules[launch->kernel].empty()) continue;
    std::vector<int64_t> own;
    for (const ir::Size& size : launch->sizes) own.push_back(size.evaluate(sizes));
    built.schedules[launch->kernel] = choose(kernels[launch->kernel], own, launch->kernel);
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
  built.image = callPlugin(compiler_->link, borrow(request));
  return built;
}

ir::Outputs Rig::run(const Built& built, const Module& module, std::span<const ir::Tensor> inputs,
                     const std::vector<int64_t>& sizes) const {
  Queue queue(*runtime_, kThreads, setup_.index);
  Execution execution(built, module, queue, sizes, setup_.exact);
  for (int i = 0; i < built.plan.inputs; ++i) execution.write(i, inputs[i]);
  if (!execution.run(built.plan.steps)) return std::nullopt;
  std::vector<ir::Tensor> outputs;
  outputs.reserve(built.plan.outputs);
  for (int i = 0; i < built.plan.outputs; ++i) outputs.push_back(execution.read(built.plan.inputs + i));
  execution.checkGuards();
  return outputs;
}

}  // namespace sol::conformance
