#include "client/executable.h"

#include <algorithm>

#include "sdk/arithmetic.h"
#include "sdk/installation.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/wire.h"

namespace sol::client {

using SizeKind = wire::SizeStep::Kind;

// For a symbol, `a` and `b` are the input and the dimension that give its value.
struct Executable::SizeStep {
  SizeKind kind;
  int64_t a;
  int64_t b;
};

struct Executable::Buffer {
  DType dtype;
  std::vector<uint32_t> shape;
  std::vector<uint32_t> order;
  uint32_t offset;
};

// A check has no kernel, and one buffer.
struct Executable::Step {
  const SolKernel* kernel;
  std::vector<uint32_t> buffers;
  std::vector<uint32_t> sizes;
};

struct Executable::Workspace {
  Queue queue;
  DeviceMemory arena;
  int64_t bytes = -1;
  std::vector<void*> buffers;
  std::vector<int64_t> sizes;
};

Executable::Executable(std::string_view bytes) {
  const Decoded<wire::Executable> executable(bytes);
  const auto plan = executable->getPlan();
  runtime_ = &loadRuntime(runtimePath(viewOf(executable->getRuntime())));
  module_.emplace(*runtime_, viewOf(executable->getImage()));
  threads_ = executable->getThreads();
  inputs_ = plan.getInputs();
  outputs_ = plan.getOutputs();
  arenaBytes_ = plan.getArenaBytes();
  assumptions_ = vectorOf<uint32_t>(plan.getAssumptions());
  for (const auto step : plan.getSizes()) sizeSteps_.push_back({step.getKind(), step.getA(), step.getB()});

  for (const auto buffer : plan.getBuffers()) {
    buffers_.push_back({static_cast<DType>(buffer.getDtype()), vectorOf<uint32_t>(buffer.getShape()),
                        vectorOf<uint32_t>(buffer.getOrder()), buffer.getOffset()});
    const std::vector<uint32_t>& shape = buffers_.back().shape;
    for (size_t axis = 0; axis < shape.size() && buffers_.size() <= inputs_; ++axis) {
      SizeStep& step = sizeSteps_.at(shape[axis]);
      if (step.kind == SizeKind::SYMBOL) step = {step.kind, std::ssize(buffers_) - 1, static_cast<int64_t>(axis)};
    }
  }

  std::vector<const SolKernel*> kernels;
  for (const auto symbol : executable->getSymbols()) kernels.push_back(module_->find(symbol.cStr()));
  for (const auto step : plan.getSteps()) {
    if (step.isCheck()) {
      steps_.push_back({nullptr, {step.getCheck()}, {}});
    } else if (step.isLaunch()) {
      const auto launch = step.getLaunch();
      steps_.push_back({kernels.at(launch.getKernel()), vectorOf<uint32_t>(launch.getBuffers()),
                        vectorOf<uint32_t>(launch.getSizes())});
    } else {
      fail(SOL_UNSUPPORTED, "the plan has a kind of step that this client is too old for");
    }
  }
}

Executable::~Executable() = default;

Executable::Sizes Executable::evaluate(std::span<const TensorView> inputs) const {
  Sizes sizes;
  sizes.reserve(sizeSteps_.size());
  for (const auto [kind, a, b] : sizeSteps_) {
    switch (kind) {
      case SizeKind::CONSTANT: sizes.push_back(a); break;
      // An empty dimension then fails to match.
      case SizeKind::SYMBOL: sizes.push_back(std::max<int64_t>(inputs[a].shape[b], 1)); break;
      case SizeKind::ADD: sizes.push_back(checkedAdd(sizes[a], sizes[b])); break;
      case SizeKind::MUL: sizes.push_back(checkedMul(sizes[a], sizes[b])); break;
      case SizeKind::FLOOR_DIV: sizes.push_back(floorQuotient(sizes[a], sizes[b])); break;
      case SizeKind::MIN: sizes.push_back(std::min(sizes[a], sizes[b])); break;
      case SizeKind::MAX: sizes.push_back(std::max(sizes[a], sizes[b])); break;
    }
  }
  return sizes;
}

bool Executable::matches(const Buffer& buffer, const TensorView& tensor, const Sizes& sizes) {
  bool dense = true;
  int64_t stride = 1;
  for (auto axis = buffer.order.rbegin(); axis != buffer.order.rend(); ++axis) {
    const int64_t size = tensor.shape[*axis];
    if (size != sizes[buffer.shape[*axis]]) return false;
    dense = dense && (size == 1 || tensor.strides[*axis] == stride);
    stride *= size;
  }
  return dense || stride == 0;
}

std::optional<Executable::Sizes> Executable::bind(std::span<const TensorView> inputs) const {
  if (inputs.size() != inputs_) fail(SOL_INVALID, "the plan takes {} inputs, got {}", inputs_, inputs.size());
  for (size_t i = 0; i < inputs_; ++i) {
    if (inputs[i].dtype != buffers_[i].dtype || inputs[i].shape.size() != buffers_[i].shape.size()) return std::nullopt;
  }
  Sizes sizes = evaluate(inputs);
  if (std::ranges::any_of(assumptions_, [&](uint32_t row) { return sizes[row] < 0; })) return std::nullopt;
  for (size_t i = 0; i < inputs_; ++i) {
    if (!matches(buffers_[i], inputs[i], sizes)) return std::nullopt;
  }
  for (const Buffer& buffer : buffers_) {
    int64_t elements = 1;
    for (const uint32_t row : buffer.shape) {
      if (sizes[row] < 0) return std::nullopt;
      elements = checkedMul(elements, sizes[row]);
    }
    if (elements > kMaxElements)
      fail(SOL_UNSUPPORTED, "a tensor of {} elements is past the limit of {}", elements, kMaxElements);
  }
  return sizes;
}

Layout Executable::outputLayout(size_t output, const Sizes& sizes) const {
  const Buffer& buffer = buffers_[inputs_ + output];
  Layout layout{buffer.dtype, {}, std::vector<int64_t>(buffer.shape.size())};
  for (const uint32_t row : buffer.shape) layout.shape.push_back(sizes[row]);
  int64_t stride = 1;
  for (auto axis = buffer.order.rbegin(); axis != buffer.order.rend(); ++axis) {
    layout.strides[*axis] = stride;
    stride *= std::max<int64_t>(layout.shape[*axis], 1);
  }
  return layout;
}

std::unique_ptr<Executable::Workspace> Executable::borrowWorkspace(int64_t bytes) const {
  std::unique_ptr<Workspace> workspace;
  if (const std::scoped_lock lock(mutex_); !spare_.empty()) {
    workspace = std::move(spare_.back());
    spare_.pop_back();
  }
  if (!workspace) workspace = std::make_unique<Workspace>(Workspace{Queue(*runtime_, threads_)});
  if (workspace->bytes < bytes) {
    workspace->arena.reset();
    workspace->arena = workspace->queue.allocate(bytes);
    workspace->bytes = bytes;
  }
  return workspace;
}

bool Executable::execute(Workspace& workspace, const Sizes& sizes, std::span<void* const> addresses) const {
  auto* arena = static_cast<char*>(workspace.arena.get());
  for (const Step& step : steps_) {
    workspace.buffers.clear();
    for (const uint32_t buffer : step.buffers) {
      // An empty tensor may have no address, and kernels may read one element of it, which they ignore.
      void* address = buffer < addresses.size() ? addresses[buffer] : arena + sizes[buffers_[buffer].offset];
      workspace.buffers.push_back(address == nullptr ? arena : address);
    }
    if (step.kernel == nullptr) {
      char holds = 0;
      workspace.queue.download(&holds, workspace.buffers.front(), 1);
      if (holds == 0) return false;
      continue;
    }
    workspace.sizes.clear();
    for (const uint32_t row : step.sizes) workspace.sizes.push_back(sizes[row]);
    workspace.queue.launch(step.kernel, workspace.buffers.data(), workspace.sizes.data());
  }
  workspace.queue.finish();
  return true;
}

bool Executable::run(const Sizes& sizes, std::span<void* const> addresses) const {
  std::unique_ptr<Workspace> workspace = borrowWorkspace(arenaBytes(sizes));
  const bool finished = execute(*workspace, sizes, addresses);
  const std::scoped_lock lock(mutex_);
  spare_.push_back(std::move(workspace));
  return finished;
}

}  // namespace sol::client
