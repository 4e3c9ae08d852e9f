#include "client/execution/executable.h"

#include <chrono>
#include <utility>

#include "client/execution/context.h"
#include "client/execution/interruption.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/wire.h"
#include "support/host/installation.h"

namespace sol::client {
namespace {

Timing timingOf(const FlatPlan& plan, const SolStep& step, const PlanSizes& sizes, double seconds) {
  const std::span buffers = plan.items(step.buffers);
  const auto widthOf = [&](int32_t buffer) { return sol_dtype_bytes(plan.buffers()[buffer].dtype); };
  const int64_t elements = sizes[step.elements];
  Timing timing{
      .kernel = step.kernel,
      .function = step.kind == SOL_STEP_CALL ? static_cast<int32_t>(sizes[plan.items(step.sizes).front()]) : 0,
      .seconds = seconds,
      .operations = static_cast<double>(elements) * static_cast<double>(sizes[step.operations]),
      .buffers = {buffers.begin(), buffers.end()},
      .outputs = step.outputs};
  for (const int32_t buffer : buffers) {
    int64_t bytes = plan.bytesIn(buffer, sizes);
    if (std::ranges::count(plan.items(step.sampled), buffer) > 0) bytes = std::min(bytes, elements * widthOf(buffer));
    timing.bytes += bytes;
    if (plan.buffers()[buffer].parameter != 0) timing.weights.emplace_back(buffer, bytes);
  }
  return timing;
}

}  // namespace

std::vector<Timing> Executable::steps(const PlanSizes& sizes) const {
  std::vector<Timing> found;
  for (const SolStage& stage : plan_.stages()) {
    for (const SolStep& step : plan_.items<SolStep>(stage.steps)) {
      const std::span buffers = plan_.items(step.buffers);
      const bool copies = step.kind == SOL_STEP_COPY && plan_.buffers()[buffers.back()].alias != buffers.front();
      if (step.kind == SOL_STEP_LAUNCH || step.kind == SOL_STEP_CALL || copies)
        found.push_back(timingOf(plan_, step, sizes, 0));
    }
  }
  return found;
}

Executable::Executable(std::string_view bytes, Options options)
    : Executable(std::move(options), *Decoded<wire::Executable>(bytes)) {}

template <class Reader>
Executable::Executable(Options options, Reader message)
    : options_(std::move(options)),
      plan_(viewOf(message.getPlan())),
      threads_(message.getThreads()),
      symbols_(vectorOf<std::string>(message.getSymbols())),
      notes_(message.getNotes()) {
  if (options_.runtime == nullptr) options_.runtime = &loadRuntime(runtimePath(viewOf(message.getRuntime())));
  if (hasOwnMemory(*options_.runtime)) memory_ = options_.zeroCopy ? Memory::ZeroCopy : Memory::Copied;
  if (memory_ != Memory::Host || options_.loadsLazily) {
    code_ = viewOf(message.getCode());
  } else {
    kernels_.emplace(*options_.runtime, viewOf(message.getCode()), options_.device, symbols_);
  }
}

Executable::~Executable() {
  if (memory_ == Memory::Host || !kernels_) return;
  offloader_ = {};
  if (plan_->textures.count > 0) {  // Textures are released through the device's queue.
    const Device::Lock lock = device().lock();
    spare_.clear();
  }
  // Does not wait for the lock: another thread's call may take long, or may be waiting for this thread.
  if (const auto lock = device().lockIfFree(); lock && memory_ == Memory::Copied) device().heap().trim();
}

CopyCosts Executable::copyCosts() const {
  if (memory_ != Memory::Copied) return {};
  const Device::Lock lock = device().lock();
  return offloader_.costs;
}

std::optional<PlanSizes> Executable::bind(std::span<const SolView> inputs) const {
  if (std::ssize(inputs) != plan_.inputs())
    fail(SOL_INVALID, "the plan takes {} inputs, got {}", plan_.inputs(), inputs.size());
  PlanSizes sizes(plan_->sizes.count);
  int32_t buffer = -1;
  const SolFit fit = sol_bind(plan_.get(), inputs.data(), options_.mostElements, sizes.data(), &buffer);
  if (fit == SOL_FITS) return sizes;
  if (fit != SOL_TOO_LARGE) return std::nullopt;
  if (buffer < 0) plan_.failWithOverflow(sizes);
  double elements = 1;
  for (const int32_t row : plan_.items(plan_.buffers()[buffer].shape)) elements *= static_cast<double>(sizes[row]);
  fail(SOL_UNSUPPORTED, "a tensor of {:.0f} elements is past the limit of {}", elements, options_.mostElements);
}

PlanSizes Executable::sizesAt(std::span<const int64_t> dimensions) const {
  std::vector<size_t> starts{0};
  for (const SolBuffer& input : plan_.buffers().first(plan_.inputs()))
    starts.push_back(starts.back() + input.shape.count);
  if (dimensions.size() < starts.back()) fail(SOL_INVALID, "the plan's inputs have more dimensions than were given");
  return plan_.sizesWith([&](const SolSymbol& symbol) {
    const int64_t multiple = std::max<int64_t>(plan_.size(symbol.size).b, 1);
    return std::max<int64_t>(dimensions[starts[symbol.input] + symbol.axis] / multiple, 1);
  });
}

std::vector<int64_t> Executable::variables(int32_t buffer) const {
  std::vector<int64_t> numbers;
  for (const int32_t row : plan_.items(plan_.buffers()[buffer].shape))
    numbers.push_back(plan_.size(row).kind == SOL_SIZE_CONSTANT ? -1 : row);
  return numbers;
}

std::unique_ptr<Executable::Context> Executable::borrowContext() const {
  const std::scoped_lock lock(mutex_);
  if (spare_.empty()) {
    const LoadedKernels& kernels =
        kernels_ ? *kernels_ : kernels_.emplace(*options_.runtime, code_, options_.device, symbols_);
    std::string().swap(code_);
    return std::make_unique<Context>(*this, kernels);
  }
  std::unique_ptr<Context> context = std::move(spare_.back());
  spare_.pop_back();
  return context;
}

void Executable::giveBack(std::unique_ptr<Context> context) const {
  if (!options_.keepsArena) return;
  const std::scoped_lock lock(mutex_);
  spare_.push_back(std::move(context));
}

int64_t Executable::scratchBytes(size_t stage, const PlanSizes& sizes) const {
  const SolRuntimePlugin& runtime = *options_.runtime;
  const bool lendsScratch = memory_ == Memory::ZeroCopy && SOL_HAS_ENTRY(&runtime, scratch_bytes);
  if (!lendsScratch) return 0;
  if (const std::scoped_lock lock(mutex_); scratchBytes_.contains(stage) && scratchBytes_[stage].first == sizes)
    return scratchBytes_[stage].second;
  size_t most = 0;
  std::unique_ptr<Context> context = borrowContext();
  context->execution.visitLaunches({.stage = &plan_.stages()[stage], .sizes = sizes.data()},
                                   [&](const SolStep&, const SolLaunch& launch) {
                                     size_t own = 0;
                                     callPlugin(runtime.scratch_bytes, launch.kernel, launch.sizes, &own);
                                     most = std::max(most, own);
                                   });
  giveBack(std::move(context));
  const std::scoped_lock lock(mutex_);
  return (scratchBytes_[stage] = {sizes, most}).second;
}

int64_t Executable::arenaBytes(size_t stage, const PlanSizes& sizes) const {
  return sol_room_for(sizes[plan_.stages()[stage].arena_bytes]) + scratchBytes(stage, sizes);
}

bool Executable::run(size_t stage, const PlanSizes& sizes, std::span<const SolView> inputs,
                     std::span<const SolView> outputs, const RunOptions& options) const {
  const bool needsPrepacking =
      plan_->prepacking.steps.count > 0 || (memory_ == Memory::Copied && !options_.frozen.empty());
  if (stage == 0 && needsPrepacking && options.prepacked == nullptr) {
    PrepackCache cache;
    const Prepacked own = prepack(sizes, inputs, cache, {}, options.stream);
    RunOptions prepared = options;
    prepared.prepacked = &own;
    return run(stage, sizes, inputs, outputs, prepared);
  }
  SolRun run{.stage = &plan_.stages()[stage],
             .sizes = sizes.data(),
             .inputs = inputs.data(),
             .outputs = outputs.data(),
             .placed = options.prepacked != nullptr ? options.prepacked->addresses.data() : nullptr,
             .arena = options.arena};
  if (memory_ == Memory::Host) return execute(run, sizes, options);
  const Device::Lock lock = device().lock();
  if (memory_ == Memory::Copied) return runCopying(run, sizes, options);
  device().queue().follow(options.stream);
  run.scratch = static_cast<char*>(run.arena) + sol_room_for(sizes[run.stage->arena_bytes]);
  run.ignores_values = stage == 0 && settled_.holdAt(sizes);
  const bool complete = execute(run, sizes, options);
  if (complete && stage == 0 && !run.ignores_values && options.timings == nullptr) settled_.notePass(sizes);
  return complete;
}

bool Executable::runCopying(SolRun run, const PlanSizes& sizes, const RunOptions& options) const {
  const std::shared_ptr<char> arena = device().heap().allocate(sizes[run.stage->arena_bytes]);
  std::vector<std::shared_ptr<char>> held;
  std::vector<SolView> inputs(run.inputs, run.inputs + run.stage->inputs.count);
  for (size_t i = 0; const int32_t buffer : plan_.items(run.stage->inputs)) {
    SolView& input = inputs[i++];
    if (input.on_device) continue;
    const void* const host = std::exchange(input.data, nullptr);
    if (!plan_.touches(*run.stage, buffer) || (run.placed != nullptr && run.placed[buffer] != nullptr)) continue;
    const bool isWeight = plan_.buffers()[buffer].parameter != 0;
    held.push_back(offloader_.upload(device(), buffer, host, plan_.bytesIn(buffer, sizes), isWeight));
    input.data = held.back().get();
  }
  const std::span wanted(run.outputs, run.stage->outputs.count);
  const auto bytesOfOutput = [&](size_t i) { return plan_.bytesIn(plan_.items(run.stage->outputs)[i], sizes); };
  std::vector<SolView> outputs(wanted.begin(), wanted.end());
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!wanted[i].on_device) outputs[i].data = held.emplace_back(device().heap().allocate(bytesOfOutput(i))).get();
  }
  std::tie(run.inputs, run.outputs, run.arena) = std::tuple(inputs.data(), outputs.data(), arena.get());
  if (!execute(run, sizes, options)) return false;
  for (size_t i = 0; i < outputs.size(); ++i) {
    if (!wanted[i].on_device && wanted[i].data != nullptr)
      offloader_.download(device(), wanted[i].data, outputs[i].data, bytesOfOutput(i));
  }
  return true;
}

bool Executable::execute(SolRun run, const PlanSizes& sizes, const RunOptions& options) const {
  using Clock = std::chrono::steady_clock;
  std::unique_ptr<Context> context = borrowContext();
  Queue& queue = context->queue;
  ExecutionContext::LaunchHook timed;
  if (options.timings != nullptr) {
    queue.finish();
    run.ignores_values = true;
    timed = [&](const SolStep& step, const SolLaunch& launch) {
      const auto start = Clock::now();
      queue.launch(launch);
      queue.finish();
      // A profile must not write its inputs, so it makes copies that a call does not need.
      const std::span buffers = plan_.items(step.buffers);
      const bool isSpared = step.kind == SOL_STEP_COPY && plan_.buffers()[buffers.back()].alias == buffers.front();
      if (isSpared && memory_ != Memory::Copied) return;
      options.timings->push_back(
          timingOf(plan_, step, sizes, std::chrono::duration<double>(Clock::now() - start).count()));
    };
  }
  const auto handOver = [&] {
    if (memory_ == Memory::ZeroCopy) return queue.submit();
    queue.finish();
  };
  const Library library = [&](const SolStep& step, std::span<void*> buffers, std::span<const int64_t> numbers) {
    handOver();
    const auto start = Clock::now();
    options.library(step, buffers, numbers);
    if (options.timings == nullptr) return;
    queue.finish();
    options.timings->push_back(
        timingOf(plan_, step, sizes, std::chrono::duration<double>(Clock::now() - start).count()));
  };
  if (options.library) ExecutionContext::attach(library, run);
  Interruption interruption(options.poll, memory_ == Memory::ZeroCopy ? nullptr : &queue);
  if (options.poll) interruption.attachTo(run);
  const uint64_t calledBefore = queue.libraryCalls();
  const bool complete = context->execution.execute(run, timed);
  handOver();
  traffic().libraryCalls += static_cast<int64_t>(queue.libraryCalls() - calledBefore);
  giveBack(std::move(context));
  interruption.rethrow();
  return complete;
}

}  // namespace sol::client
