#include "client/executable.h"

#include <algorithm>
#include <chrono>
#include <numeric>

#include "sdk/arithmetic.h"
#include "sdk/digest.h"
#include "sdk/installation.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/size_steps.h"
#include "sdk/wire.h"

namespace sol::client {

namespace {

using SizeKind = SizeStep::Kind;

int64_t inWholeLines(int64_t bytes) { return (bytes + 63) / 64 * 64; }

// Vendors' libraries want it at a multiple of 256.
int64_t startOfScratch(int64_t arenaBytes) { return (arenaBytes / 256 + 1) * 256; }

Stage readStage(wire::Stage::Reader in) {
  Stage stage{vectorOf<uint32_t>(in.getInputs()),
              vectorOf<uint32_t>(in.getOutputs()),
              {},
              {},
              in.getFirstStep(),
              in.getArenaBytes()};
  for (const auto seed : in.getSeeds())
    stage.seeds.push_back({seed.getOutput(), seed.getCotangent(), seed.getPresence()});
  for (const auto gradient : in.getGradients()) {
    stage.gradients.push_back({gradient.getOf(), gradient.getBuffer(), vectorOf<uint32_t>(gradient.getSources())});
  }
  return stage;
}

}  // namespace

struct Executable::Image {
  DType dtype;
  uint32_t width;
  uint32_t height;
};

struct Executable::Buffer {
  DType dtype;
  std::vector<uint32_t> shape;
  std::vector<uint32_t> order;
  uint32_t offset;
  bool parameter;
  int32_t image;
};

struct Executable::Step {
  wire::Step::Which kind;
  uint32_t number;  // Of the kernel, or of the steps to repeat.
  std::vector<uint32_t> buffers;
  std::vector<uint32_t> sizes;
  uint32_t operations;
  std::vector<uint32_t> sampled;
};

struct Executable::Workspace {
  struct Image {
    DeviceMemory memory;
    int64_t width;
    int64_t height;
  };

  std::optional<Queue> own;
  Queue* queue;  // That, or the device's.
  DeviceMemory arena;
  std::vector<Image> images;
  int64_t bytes = -1;
  std::vector<char*> addresses;  // Of all buffers.
  std::vector<Timing>* timings;
  void* scratch = nullptr;
  // Of one launch.
  std::vector<void*> buffers;
  std::vector<int64_t> sizes;
};

Executable::Executable(std::string_view bytes) : Executable(bytes, 0) {}

Executable::Executable(std::string_view bytes, uint32_t device) : Executable(bytes, device, nullptr) {
  if (!hasOwnMemory(*runtime_)) load();
}

Executable::Executable(std::string_view bytes, uint32_t device, const SolRuntimePlugin* runtime)
    : deviceIndex_(device) {
  const Decoded<wire::Executable> executable(bytes);
  const auto plan = executable->getPlan();
  runtime_ = runtime != nullptr ? runtime : &loadRuntime(runtimePath(viewOf(executable->getRuntime())));
  code_ = viewOf(executable->getImage());
  threads_ = executable->getThreads();
  inputs_ = plan.getInputs();
  outputs_ = plan.getOutputs();
  stages_.push_back({.inputs = std::vector<uint32_t>(inputs_),
                     .outputs = std::vector<uint32_t>(outputs_),
                     .firstStep = plan.getPreparation(),
                     .arenaBytes = plan.getArenaBytes()});
  std::iota(stages_[0].inputs.begin(), stages_[0].inputs.end(), 0);
  std::iota(stages_[0].outputs.begin(), stages_[0].outputs.end(), inputs_);
  for (const auto stage : plan.getBackward()) stages_.push_back(readStage(stage));
  assumptions_ = vectorOf<uint32_t>(plan.getAssumptions());
  sizeSteps_ = readSizeSteps(plan.getSizes());
  for (const auto image : plan.getImages())
    images_.push_back({static_cast<DType>(image.getDtype()), image.getWidth(), image.getHeight()});

  for (const auto buffer : plan.getBuffers()) {
    buffers_.push_back({static_cast<DType>(buffer.getDtype()), vectorOf<uint32_t>(buffer.getShape()),
                        vectorOf<uint32_t>(buffer.getOrder()), buffer.getOffset(), buffer.getParameter(),
                        buffer.getImage()});
    const std::vector<uint32_t>& shape = buffers_.back().shape;
    for (size_t axis = 0; axis < shape.size() && buffers_.size() <= inputs_; ++axis) {
      SizeStep& step = sizeSteps_.at(shape[axis]);
      if (step.kind == SizeKind::Symbol) step = {step.kind, std::ssize(buffers_) - 1, static_cast<int64_t>(axis)};
    }
  }

  symbols_ = vectorOf<std::string>(executable->getSymbols());
  notes_ = executable->getNotes();
  for (const auto step : plan.getSteps()) {
    if (step.isCheck()) {
      steps_.push_back({step.which(), 0, {step.getCheck()}});
    } else if (step.isLaunch()) {
      const auto launch = step.getLaunch();
      steps_.push_back({step.which(), launch.getKernel(), vectorOf<uint32_t>(launch.getBuffers()),
                        vectorOf<uint32_t>(launch.getSizes()), launch.getOperations(),
                        vectorOf<uint32_t>(launch.getSampled())});
    } else if (step.isRepeat()) {
      const auto loop = step.getRepeat();
      steps_.push_back(
          {step.which(),
           loop.getSteps(),
           {loop.getInitial(), loop.getSequence(), loop.getResult(), loop.getState(), loop.getItem(), loop.getNext()}});
    } else {
      fail(SOL_UNSUPPORTED, "the plan has a kind of step that this client is too old for");
    }
  }
}

Executable::~Executable() {
  // Images go back through the device's queue.
  const bool shares = !images_.empty() && !spare_.empty();
  const auto lock = shares ? device().lock() : std::unique_lock<std::mutex>();
  spare_.clear();
}

void Executable::load() const {
  Module module(*runtime_, code_, deviceIndex_);
  kernels_.clear();
  for (const std::string& symbol : symbols_) kernels_.push_back(module.find(symbol.c_str()));
  module_.emplace(std::move(module));
  std::string().swap(code_);
}

// For a symbol, `a` and `b` are the input and the dimension that give its value. An empty one then fails to match.
Executable::Sizes Executable::evaluate(std::span<const TensorView> inputs) const {
  return evaluateSizes(sizeSteps_,
                       [&](const SizeStep& step) { return std::max<int64_t>(inputs[step.a].shape[step.b], 1); });
}

bool Executable::fits(size_t number, const TensorView& tensor, const Sizes& sizes) const {
  const Buffer& buffer = buffers_.at(number);
  if (tensor.dtype != buffer.dtype || tensor.shape.size() != buffer.shape.size()) return false;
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
    if (!fits(i, inputs[i], sizes)) return std::nullopt;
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

std::vector<int64_t> Executable::variables(size_t buffer) const {
  std::vector<int64_t> numbers;
  for (const int64_t row : buffers_.at(buffer).shape)
    numbers.push_back(sizeSteps_[row].kind == SizeKind::Constant ? -1 : row);
  return numbers;
}

Executable::Sizes Executable::sizesAt(const std::vector<int64_t>& dimensions) const {
  std::vector<TensorView> inputs;
  std::span rest(dimensions);
  for (const Buffer& buffer : std::span(buffers_).first(inputs_)) {
    if (rest.size() < buffer.shape.size()) fail(SOL_INVALID, "the plan's inputs have more dimensions than were given");
    inputs.push_back({nullptr, buffer.dtype, rest.first(buffer.shape.size()), {}});
    rest = rest.subspan(buffer.shape.size());
  }
  return evaluate(inputs);
}

Layout Executable::layout(size_t number, const Sizes& sizes) const {
  const Buffer& buffer = buffers_.at(number);
  Layout layout{buffer.dtype, {}, std::vector<int64_t>(buffer.shape.size())};
  layout.shape.reserve(buffer.shape.size());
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
  if (const std::scoped_lock lock(mutex_); !module_) {
    load();
  } else if (!spare_.empty()) {
    workspace = std::move(spare_.back());
    spare_.pop_back();
  }
  if (!workspace) {
    workspace = std::make_unique<Workspace>();
    workspace->queue = hasOwnMemory(*runtime_) ? &device().queue() : &workspace->own.emplace(*runtime_, threads_);
  }
  if (workspace->own && workspace->bytes < bytes) {
    workspace->arena.reset();
    workspace->arena = workspace->queue->allocate(bytes);
    workspace->bytes = bytes;
  }
  return workspace;
}

void Executable::giveBack(std::unique_ptr<Workspace> workspace) const {
  const std::scoped_lock lock(mutex_);
  spare_.push_back(std::move(workspace));
}

int64_t Executable::bytesIn(uint32_t buffer, const Sizes& sizes) const {
  int64_t count = bytesOf(buffers_[buffer].dtype);
  for (const uint32_t row : buffers_[buffer].shape) count *= sizes[row];
  return count;
}

std::span<const Executable::Step> Executable::preparation() const {
  return std::span(steps_).first(stages_.front().firstStep);
}

std::span<const Executable::Step> Executable::stepsOf(size_t stage) const {
  const size_t end = stage + 1 < stages_.size() ? stages_[stage + 1].firstStep : steps_.size();
  return std::span(steps_).first(end).subspan(stages_[stage].firstStep);
}

std::set<uint32_t> Executable::buffersOf(size_t stage) const {
  std::set<uint32_t> touched;
  for (const Step& step : stepsOf(stage)) touched.insert(step.buffers.begin(), step.buffers.end());
  return touched;
}

int64_t Executable::bytesToLend(size_t stage, const Sizes& sizes) const {
  const std::scoped_lock lock(mutex_);
  if (!module_) load();
  size_t most = 0;
  std::vector<int64_t> own;
  for (const Step& step : stepsOf(stage)) {
    if (step.kind != wire::Step::LAUNCH || !module_) continue;
    own.clear();
    for (const uint32_t row : step.sizes) own.push_back(sizes[row]);
    most = std::max(most, module_->scratchBytes(kernels_.at(step.number), own.data()));
  }
  return startOfScratch(sizes[stages_[stage].arenaBytes]) + static_cast<int64_t>(most);
}

bool Executable::isParameter(uint32_t buffer) const { return buffers_[buffer].parameter; }

std::vector<uint32_t> Executable::preparedFrom() const {
  std::set<uint32_t> read;
  for (const Step& step : preparation()) read.insert(step.buffers.begin(), step.buffers.end());
  return {read.begin(), read.lower_bound(inputs_)};
}

int64_t Executable::preparedBytes(const Sizes& sizes) const {
  int64_t bytes = 0;
  for (const Step& step : preparation()) bytes += inWholeLines(bytesIn(step.buffers.back(), sizes));
  return bytes;
}

Prepared Executable::prepare(const Sizes& sizes, std::span<void* const> inputs,
                             const std::map<uint32_t, int64_t>& versions, Shelf& shelf) const {
  std::vector<std::string> names(inputs_);
  for (uint32_t i = 0; i < inputs_; ++i)
    names[i] = fmt::format("{}@{}", inputs[i], versions.contains(i) ? versions.at(i) : 0);
  return prepare(sizes, std::move(names), [&](uint32_t input) { return inputs[input]; }, shelf);
}

Prepared Executable::prepare(const Sizes& sizes, std::vector<std::string> names,
                             const std::function<void*(uint32_t)>& addressOf, Shelf& shelf) const {
  const std::scoped_lock lock(shelf.mutex);
  std::erase_if(shelf.results, [](const auto& entry) { return entry.second.expired(); });
  names.resize(buffers_.size());
  Prepared prepared;
  std::vector<Step> missing;
  int64_t bytes = 0;
  for (const Step& step : preparation()) {
    const uint32_t result = step.buffers.back();
    std::string recipe = fmt::format("{} on {}", symbols_[step.number], deviceIndex_);
    for (const uint32_t buffer : step.buffers) recipe += " " + names[buffer];
    names[result] = digest(recipe);
    prepared[result] = shelf.results[names[result]].lock();
    if (prepared[result]) continue;
    missing.push_back(step);
    bytes += inWholeLines(bytesIn(result, sizes));
  }
  if (missing.empty()) return prepared;

  // On the host in one piece, and so on huge pages.
  const auto slab = hasOwnMemory(*runtime_) ? nullptr : std::make_shared<Slab>(*runtime_, bytes);
  for (int64_t offset = 0; const Step& step : missing) {
    const int64_t own = inWholeLines(bytesIn(step.buffers.back(), sizes));
    prepared[step.buffers.back()] = slab ? std::shared_ptr<char>(slab, static_cast<char*>(slab->memory.get()) + offset)
                                         : device().heap().allocate(own);
    offset += own;
  }
  std::unique_ptr<Workspace> workspace = borrowWorkspace(0);
  workspace->timings = nullptr;
  workspace->scratch = nullptr;
  workspace->addresses.assign(buffers_.size(), prepared[missing.front().buffers.back()].get());
  for (const Step& step : missing) {
    for (const uint32_t buffer : step.buffers) {
      if (void* input = buffer < inputs_ ? addressOf(buffer) : nullptr)
        workspace->addresses[buffer] = static_cast<char*>(input);
    }
  }
  for (const auto& [buffer, memory] : prepared) workspace->addresses[buffer] = memory.get();
  execute(*workspace, sizes, missing);
  workspace->queue->finish();
  giveBack(std::move(workspace));
  for (const auto& [buffer, memory] : prepared) shelf.results[names[buffer]] = memory;
  return prepared;
}

void Executable::placeImages(Workspace& workspace, const Sizes& sizes) const {
  workspace.images.resize(images_.size());
  for (size_t i = 0; i < images_.size(); ++i) {
    auto& [memory, width, height] = workspace.images[i];
    const auto [wantedWidth, wantedHeight] = std::pair(sizes[images_[i].width], sizes[images_[i].height]);
    if (memory && width >= wantedWidth && height >= wantedHeight) continue;
    memory.reset();
    memory = workspace.queue->allocateImage(wantedWidth, wantedHeight, bytesOf(images_[i].dtype));
    std::tie(width, height) = std::tie(wantedWidth, wantedHeight);
  }
  for (size_t i = 0; i < buffers_.size(); ++i) {
    if (buffers_[i].image >= 0)
      workspace.addresses[i] = static_cast<char*>(workspace.images[buffers_[i].image].memory.get());
  }
}

void Executable::repeat(Workspace& workspace, const Sizes& sizes, const Step& step) const {
  enum : uint8_t { kInitial, kSequence, kResult, kState, kItem, kNext };
  const auto address = [&](int role) -> char*& { return workspace.addresses[step.buffers[role]]; };
  const auto bytes = [&](int role) { return bytesIn(step.buffers[role], sizes); };
  for (int64_t row = 0; row < sizes[buffers_[step.buffers[kSequence]].shape.front()]; ++row) {
    address(kState) = address(row == 0 ? kInitial : kNext);
    address(kItem) = address(kSequence) + row * bytes(kItem);
    address(kNext) = address(kResult) + row * bytes(kNext);
    execute(workspace, sizes, {&step + 1, step.number});
  }
}

Timing Executable::timingOf(const Step& step, const Sizes& sizes, double seconds) const {
  const int64_t elements = bytesIn(step.buffers.back(), sizes) / bytesOf(buffers_[step.buffers.back()].dtype);
  Timing timing{step.number, seconds, static_cast<double>(elements) * static_cast<double>(sizes[step.operations]),
                0,           {},      step.buffers};
  for (const uint32_t buffer : step.buffers) {
    int64_t bytes = bytesIn(buffer, sizes);
    if (std::ranges::count(step.sampled, buffer) > 0)
      bytes = std::min(bytes, elements * bytesOf(buffers_[buffer].dtype));
    timing.bytes += bytes;
    if (buffers_[buffer].parameter) timing.weights.emplace_back(buffer, bytes);
  }
  return timing;
}

bool Executable::execute(Workspace& workspace, const Sizes& sizes, std::span<const Step> steps) const {
  using Clock = std::chrono::steady_clock;
  for (auto step = steps.begin(); step != steps.end(); ++step) {
    if (step->kind == wire::Step::REPEAT) {
      repeat(workspace, sizes, *step);
      step += step->number;
    } else if (step->kind == wire::Step::CHECK) {
      char holds = 0;
      workspace.queue->download(&holds, workspace.addresses[step->buffers.front()], 1);
      if (holds == 0 && workspace.timings == nullptr) return false;
    } else {
      workspace.buffers.clear();
      for (const uint32_t buffer : step->buffers) workspace.buffers.push_back(workspace.addresses[buffer]);
      workspace.sizes.clear();
      for (const uint32_t row : step->sizes) workspace.sizes.push_back(sizes[row]);
      const auto start = workspace.timings == nullptr ? Clock::time_point() : Clock::now();
      workspace.queue->launch(kernels_.at(step->number), workspace.buffers, workspace.sizes, workspace.scratch);
      if (workspace.timings == nullptr) continue;
      workspace.queue->finish();
      workspace.timings->push_back(timingOf(*step, sizes, std::chrono::duration<double>(Clock::now() - start).count()));
    }
  }
  return true;
}

bool Executable::runStage(size_t number, const Sizes& sizes, std::span<void* const> addresses, void* arena,
                          std::vector<Timing>* timings, const Prepared* prepared) const {
  const Stage& stage = stages_.at(number);
  Prepared own;
  if (prepared == nullptr) {
    if (Shelf shelf; number == 0 && !preparation().empty()) own = prepare(sizes, addresses, {}, shelf);
    prepared = &own;
  }
  std::unique_ptr<Workspace> workspace = borrowWorkspace(arena == nullptr ? sizes[stage.arenaBytes] : 0);
  auto* base = static_cast<char*>(arena == nullptr ? workspace->arena.get() : arena);
  workspace->timings = timings;
  workspace->scratch = lent_ ? base + startOfScratch(sizes[stage.arenaBytes]) : nullptr;
  workspace->addresses.clear();
  for (const Buffer& buffer : buffers_) workspace->addresses.push_back(base + sizes[buffer.offset]);
  // An empty tensor may have no address, and kernels may read one element of it, which they ignore.
  for (size_t i = 0; i < addresses.size(); ++i) {
    const uint32_t buffer = i < stage.inputs.size() ? stage.inputs[i] : stage.outputs[i - stage.inputs.size()];
    workspace->addresses[buffer] = addresses[i] == nullptr ? base : static_cast<char*>(addresses[i]);
  }
  for (const auto& [buffer, memory] : *prepared) workspace->addresses[buffer] = memory.get();
  if (!images_.empty()) placeImages(*workspace, sizes);
  const bool finished = execute(*workspace, sizes, stepsOf(number));
  lent_ ? workspace->queue->submit() : workspace->queue->finish();
  giveBack(std::move(workspace));
  return finished;
}

bool Executable::run(const Sizes& sizes, std::span<void* const> addresses, const Prepared* prepared) const {
  return runStage(0, sizes, addresses, nullptr, nullptr, prepared);
}

std::vector<Timing> Executable::profile(const Sizes& sizes, std::span<void* const> addresses,
                                        const Prepared* prepared) const {
  std::vector<Timing> timings;
  runStage(0, sizes, addresses, nullptr, &timings, prepared);
  return timings;
}

}  // namespace sol::client
