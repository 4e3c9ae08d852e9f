// Moves the input images of convolutions and pools into textures. Only an image's batch size may be variable, so that
// whether it fits a texture can be judged at compile time.
#include <algorithm>

#include "ir/core/text.h"
#include "ir/core/texture.h"
#include "ir/loop/elements.h"
#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

Axes channelsLast() { return {0, 2, 3, 1}; }

bool slidesWindow(const Node& node) { return node.op == Op::Conv || node.op == Op::PoolSum || node.op == Op::PoolMax; }

// The input that is the image of the kernel's convolution or pool.
std::optional<size_t> imageOf(const Kernel& kernel) {
  const std::optional<NodeId> anchor = loop::anchorOf(kernel);
  if (!anchor || !slidesWindow(kernel[*anchor])) return std::nullopt;
  NodeId image = kernel[*anchor].operands.front();
  while (kernel[image].op == Op::Cast) image = kernel[image].operands.front();
  return kernel[image].op == Op::Input ? std::optional<size_t>(positionOf(kernel[image])) : std::nullopt;
}

// One thread must make all four channels of a texel, so they cannot belong to different matmuls.
bool writesTexels(const Kernel& kernel) {
  if (kernel.outputs().size() > 1) return false;
  const std::optional<NodeId> anchor = loop::anchorOf(kernel);
  if (!anchor) return true;
  const Node& node = kernel[*anchor];
  if (node.op != Op::Conv) return slidesWindow(node);
  const Size groups = ConvView{node}.groups();
  return groups == 1 || kernel[node.operands[1]].type.shape[1] == 1 || node.type.shape[1] / groups % kTexel == 0;
}

class Placement {
 public:
  Placement(Plan& plan, const DeviceTraits& device) : plan_(plan), device_(device) {}

  void run() {
    std::vector<Step> steps(plan_.steps.begin(), plan_.steps.begin() + plan_.prepacking);
    std::set<int> writable;
    std::map<int, int> copies;
    for (Step step : std::span(plan_.steps).subspan(plan_.prepacking)) {
      if (step.kind == SOL_STEP_LAUNCH) {
        const std::optional<size_t> input = imageOf(plan_.kernels[step.kernel]);
        if (input && fits(plan_.buffers[step.buffers[*input]].type)) {
          int& image = step.buffers[*input];
          if (!writable.contains(image) && !copies.contains(image)) copies[image] = addCopy(image, steps);
          if (!writable.contains(image)) image = copies[image];
          giveTexture(plan_.buffers[image]);
        }
        if (step.buffers.back() >= plan_.firstTemporary && writesTexels(plan_.kernels[step.kernel]))
          writable.insert(step.buffers.back());
      }
      steps.push_back(std::move(step));
    }
    plan_.steps = std::move(steps);
    if (!plan_.textures.empty()) remakeKernels();
  }

 private:
  bool fits(const Type& type) const {
    const Shape& shape = type.shape;
    if (type.rank() != 4 || (type.dtype != DType::F32 && type.dtype != DType::F16)) return false;
    const Size image = product(std::span(shape).subspan(1));
    if (!image.isConstant() || image == 0 || shape[2].constant() > device_.textureHeight) return false;
    return textureExtents(shape, device_.textureHeight).first.nominal() <= device_.textureWidth;
  }

  void giveTexture(Buffer& buffer) {
    if (buffer.texture >= 0) return;
    const auto [width, height] = textureExtents(buffer.type.shape, device_.textureHeight);
    buffer.texture = static_cast<int>(plan_.textures.size());
    buffer.order = channelsLast();
    plan_.textures.push_back({buffer.type.dtype, width, height});
  }

  // Returns the copy's buffer.
  int addCopy(int source, std::vector<Step>& steps) {
    const Buffer original = plan_.buffers[source];
    Step launch{.kind = SOL_STEP_LAUNCH,
                .buffers = {source, static_cast<int>(plan_.buffers.size())},
                .kernel = static_cast<int>(plan_.kernels.size()),
                .elements = product(original.type.shape)};
    Type type = original.type;
    if (!type.shape[0].isConstant()) launch.sizes = {std::exchange(type.shape[0], Size::symbol(0))};
    Kernel& copy = plan_.kernels.emplace_back();
    copy.addOutput(copy.addInput(type, original.order), channelsLast());
    plan_.buffers.push_back({original.type, channelsLast()});
    steps.emplace_back(launch);
    return launch.buffers.back();
  }

  Kernel withPortsOf(const Kernel& kernel, const Step& launch) const {
    Kernel result;
    std::vector<NodeId> inputs;
    for (const Port& port : kernel.inputs()) {
      const Axes& order = plan_.buffers[launch.buffers[inputs.size()]].order;
      inputs.push_back(result.addInput(kernel[port.node].type, order, port.parameter));
    }
    for (size_t position = inputs.size(); const NodeId output : inlineRegion(result, kernel, inputs))
      result.addOutput(output, plan_.buffers[launch.buffers[position++]].order);
    const auto heightOf = [&](int buffer) { return plan_.buffers[buffer].texture < 0 ? 0 : device_.textureHeight; };
    result.setTextures(mapped(launch.buffers, heightOf));
    return result;
  }

  // Launches that shared a kernel may now differ in their ports.
  void remakeKernels() {
    const std::vector<Kernel> before = std::exchange(plan_.kernels, {});
    std::map<std::string, int> known;
    for (Step& step : plan_.steps) {
      if (!step.isLaunch()) continue;
      const bool hasTexture = std::ranges::any_of(step.buffers, [&](int b) { return plan_.buffers[b].texture >= 0; });
      Kernel kernel = hasTexture ? withPortsOf(before[step.kernel], step) : before[step.kernel];
      const auto [entry, added] = known.emplace(toText(kernel), plan_.kernels.size());
      if (added) plan_.kernels.push_back(std::move(kernel));
      step.kernel = entry->second;
    }
  }

  Plan& plan_;
  const DeviceTraits& device_;
};

}  // namespace

void placeInTextures(Plan& plan, const DeviceTraits& device) {
  const auto isInPlace = [](const Kernel& kernel) {
    return std::ranges::any_of(kernel.outputs(), [](const Port& port) { return port.subarray.has_value(); }) ||
           std::ranges::any_of(kernel.inputs(), [](const Port& port) { return port.alias >= 0; });
  };
  // A flat copy knows neither the shape nor the layout that a texture would give its source.
  const auto hinders = [&](const Step& step) {
    const bool copiesTemporary = step.kind == SOL_STEP_COPY && step.buffers.front() >= plan.firstTemporary;
    return step.body > 0 || step.kind == SOL_STEP_VIEW || copiesTemporary;
  };
  if (plan.backward.empty() && std::ranges::none_of(plan.steps, hinders) &&
      std::ranges::none_of(plan.kernels, isInPlace))
    Placement(plan, device).run();
}

}  // namespace sol::ir
