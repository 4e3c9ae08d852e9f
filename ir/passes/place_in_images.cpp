// Only the batch of such a picture may be variable, so that whether it fits an image is known here.
#include <algorithm>

#include "ir/image.h"
#include "ir/passes/passes.h"
#include "ir/text.h"

namespace sol::ir {
namespace {

Axes channelsLast() { return {0, 2, 3, 1}; }

const Node* anchorIn(const Kernel& kernel) {
  for (NodeId id = 0; id < kernel.size(); ++id) {
    if (isAnchor(kernel[id])) return &kernel[id];
  }
  return nullptr;
}

bool slidesWindow(const Node& node) { return node.op == Op::Conv || node.op == Op::PoolSum || node.op == Op::PoolMax; }

// The input that is the picture of the kernel's convolution or pool.
std::optional<size_t> pictureOf(const Kernel& kernel) {
  const Node* node = anchorIn(kernel);
  if (node == nullptr || !slidesWindow(*node)) return std::nullopt;
  do {
    node = &kernel[node->operands.front()];
  } while (node->op == Op::Cast);
  return node->op == Op::Input ? std::optional<size_t>(node->attributes.front().constant()) : std::nullopt;
}

// One thread must make all four channels of a texel, so they cannot belong to different products.
bool writesTexels(const Kernel& kernel) {
  const Node* node = anchorIn(kernel);
  if (node == nullptr || node->op != Op::Conv) return node == nullptr || slidesWindow(*node);
  const Size& groups = node->attributes.back();
  return groups == 1 || kernel[node->operands[1]].type.shape[1] == 1 || node->type.shape[1] / groups % kTexel == 0;
}

class Placement {
 public:
  Placement(Plan& plan, const DeviceTraits& device) : plan_(plan), device_(device) {}

  void run() {
    std::vector<Step> steps(plan_.steps.begin(), plan_.steps.begin() + plan_.preparation);
    std::set<int> writable;
    std::map<int, int> copies;
    for (Step step : std::span(plan_.steps).subspan(plan_.preparation)) {
      if (auto* launch = std::get_if<Launch>(&step)) {
        const std::optional<size_t> input = pictureOf(plan_.kernels[launch->kernel]);
        if (input && fits(plan_.buffers[launch->buffers[*input]].type)) {
          int& picture = launch->buffers[*input];
          if (!writable.contains(picture) && !copies.contains(picture)) copies[picture] = addCopy(picture, steps);
          if (!writable.contains(picture)) picture = copies[picture];
          giveImage(plan_.buffers[picture]);
        }
        if (launch->buffers.back() >= plan_.firstTemporary && writesTexels(plan_.kernels[launch->kernel]))
          writable.insert(launch->buffers.back());
      }
      steps.push_back(std::move(step));
    }
    plan_.steps = std::move(steps);
    if (!plan_.images.empty()) remakeKernels();
  }

 private:
  bool fits(const Type& type) const {
    const Shape& shape = type.shape;
    if (type.rank() != 4 || (type.dtype != DType::F32 && type.dtype != DType::F16)) return false;
    const Size picture = product(std::span(shape).subspan(1));
    if (!picture.isConstant() || picture == 0 || shape[2].constant() > device_.imageHeight) return false;
    return imageExtents(shape, device_.imageHeight).first.nominal() <= device_.imageWidth;
  }

  void giveImage(Buffer& buffer) {
    if (buffer.image >= 0) return;
    const auto [width, height] = imageExtents(buffer.type.shape, device_.imageHeight);
    buffer.image = static_cast<int>(plan_.images.size());
    buffer.order = channelsLast();
    plan_.images.push_back({buffer.type.dtype, width, height});
  }

  // Returns the copy's buffer.
  int addCopy(int source, std::vector<Step>& steps) {
    const Buffer original = plan_.buffers[source];
    Launch launch{static_cast<int>(plan_.kernels.size()), {source, static_cast<int>(plan_.buffers.size())}};
    Type type = original.type;
    if (!type.shape[0].isConstant()) launch.sizes = {std::exchange(type.shape[0], Size::symbol(0))};
    Kernel& copy = plan_.kernels.emplace_back();
    copy.addOutput(copy.addInput(type, original.order), channelsLast());
    plan_.buffers.push_back({original.type, channelsLast()});
    steps.emplace_back(launch);
    return launch.buffers.back();
  }

  Kernel withPortsOf(const Kernel& kernel, const Launch& launch) const {
    Kernel result;
    std::vector<NodeId> inputs;
    std::vector<int> heights;
    heights.reserve(launch.buffers.size());
    for (const int buffer : launch.buffers)
      heights.push_back(plan_.buffers[buffer].image < 0 ? 0 : device_.imageHeight);
    for (const Port& port : kernel.inputs()) {
      const Axes& order = plan_.buffers[launch.buffers[inputs.size()]].order;
      inputs.push_back(result.addInput(kernel[port.node].type, order, port.parameter));
    }
    const NodeId output =
        inlineRegion(result, kernel, inputs, [](Graph& out, Node node) { return out.add(std::move(node)); });
    result.addOutput(output, plan_.buffers[launch.buffers.back()].order);
    result.setImages(heights);
    return result;
  }

  // Launches that shared a kernel may now differ in their ports.
  void remakeKernels() {
    const std::vector<Kernel> before = std::exchange(plan_.kernels, {});
    std::map<std::string, int> known;
    for (Step& step : plan_.steps) {
      auto* launch = std::get_if<Launch>(&step);
      if (launch == nullptr) continue;
      Kernel kernel = withPortsOf(before[launch->kernel], *launch);
      const auto [entry, added] = known.emplace(toText(kernel), plan_.kernels.size());
      if (added) plan_.kernels.push_back(std::move(kernel));
      launch->kernel = entry->second;
    }
  }

  Plan& plan_;
  const DeviceTraits& device_;
};

}  // namespace

void placeInImages(Plan& plan, const DeviceTraits& device) {
  const bool loops =
      std::ranges::any_of(plan.steps, [](const Step& step) { return std::holds_alternative<Repeat>(step); });
  if (plan.backward.empty() && !loops) Placement(plan, device).run();
}

}  // namespace sol::ir
