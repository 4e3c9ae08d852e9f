#include "client/execution/executable.h"

#include <chrono>
#include <utility>

#include "client/execution/interruption.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/wire.h"
#include "support/crypto/digest.h"
#include "support/host/installation.h"

namespace sol::client {
namespace {

int64_t inWholeLines(int64_t bytes) { return (bytes + 63) / 64 * 64; }

// Host memory that lasts for as long as any part of it is held.
struct Slab {
  Slab(const SolRuntimePlugin& runtime, size_t bytes) : queue(runtime, 1), memory(queue.allocate(bytes)) {}

  Queue queue;
  DeviceMemory memory;
};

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

struct Executable::Context {
  // On the host each has a queue of its own, so that calls run side by side.
  Context(const Executable& owner, const LoadedKernels& kernels)
      : queue(owner.memory_ == Memory::Host ? own.emplace(*owner.options_.runtime, owner.threads_)
                                            : owner.device().queue()),
        execution(owner.plan_, kernels, queue) {}

  std::optional<Queue> own;
  Queue& queue;
  ExecutionContext execution;
};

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
  const std::scoped_lock lock(mutex_);
  spare_.push_back(std::move(context));
}

std::vector<uint32_t> Executable::prepackedFrom() const {
  if (memory_ == Memory::Copied) return options_.frozen;
  const std::span touched = plan_.items(plan_->prepacking.touched);
  return {touched.begin(), std::ranges::lower_bound(touched, plan_.inputs())};
}

int64_t Executable::prepackedBytes(const PlanSizes& sizes) const {
  int64_t bytes = 0;
  for (const int32_t buffer : plan_.items(plan_->prepacking.outputs))
    bytes += inWholeLines(plan_.bytesIn(buffer, sizes));
  return bytes;
}

Prepacked Executable::prepack(const PlanSizes& sizes, std::span<const SolView> inputs, PrepackCache& cache,
                              std::span<const InputVersion> versions, void* stream) const {
  std::optional<Device::Lock> lock;
  if (memory_ != Memory::Host) lock.emplace(device());
  if (memory_ == Memory::Copied) return uploadAndPrepack(sizes, inputs, cache);
  if (memory_ == Memory::ZeroCopy) device().queue().follow(stream);
  std::vector<std::string> names(inputs.size());
  for (size_t i = 0; i < inputs.size(); ++i) {
    const auto [address, version] = versions.empty() ? InputVersion{inputs[i].data, 0} : versions[i];
    names[i] = fmt::format("{}@{}", address, version);
  }
  return prepackNamed(sizes, std::move(names), [&](int32_t input) { return inputs[input].data; }, cache);
}

// Results are keyed by their sources' checksums, so a second plan uploads nothing that the first has prepacked.
Prepacked Executable::uploadAndPrepack(const PlanSizes& sizes, std::span<const SolView> inputs,
                                       PrepackCache& cache) const {
  std::vector<std::string> names(inputs.size());
  for (const int32_t input : options_.frozen) {
    if (inputs[input].on_device) fail(SOL_INVALID, "a frozen input is not on the host");
    names[input] = offloader_.checksumOf(inputs[input].data, plan_.bytesIn(input, sizes));
  }
  std::vector<std::shared_ptr<Mirror>> held;
  const auto upload = [&](int32_t input) {
    return held.emplace_back(device().mirror(inputs[input].data, plan_.bytesIn(input, sizes), names[input]));
  };
  Prepacked prepacked = prepackNamed(sizes, names, [&](int32_t input) { return upload(input)->memory.get(); }, cache);
  for (const int32_t input : options_.frozen) {
    if (plan_.touches(plan_.stages().front(), input)) prepacked.add(input, offloader_.keep(input, upload(input)));
  }
  device().queue().finish();
  return prepacked;
}

Prepacked Executable::prepackNamed(const PlanSizes& sizes, std::vector<std::string> names, const AddressOf& addressOf,
                                   PrepackCache& cache) const {
  const std::scoped_lock lock(cache.mutex);
  std::erase_if(cache.results, [](const auto& entry) { return entry.second.expired(); });
  names.resize(plan_.buffers().size());
  Prepacked prepacked{std::vector<void*>(names.size())};
  std::map<const SolStep*, int32_t> missing;  // The steps that must run, each with its output buffer.
  int64_t bytes = 0;
  for (const SolStep& step : plan_.items<SolStep>(plan_->prepacking.steps)) {
    const int32_t result = plan_.items(step.buffers).back();
    std::string recipe = fmt::format("{} on {}", symbols_[step.kernel], options_.device);
    for (const int32_t buffer : plan_.items(step.buffers)) recipe += " " + names[buffer];
    names[result] = digest(recipe);
    if (std::shared_ptr<char> known = cache.results[names[result]].lock()) {
      prepacked.add(result, std::move(known));
    } else {
      missing[&step] = result;
      bytes += inWholeLines(plan_.bytesIn(result, sizes));
    }
  }
  if (missing.empty()) return prepacked;

  // On the host, the results share one allocation, so that they get huge pages.
  const auto slab = memory_ == Memory::Host ? std::make_shared<Slab>(*options_.runtime, bytes) : nullptr;
  std::vector<SolView> inputs(plan_.inputs());
  std::map<int32_t, std::shared_ptr<char>> made;
  for (int64_t offset = 0; const auto& [step, result] : missing) {
    const int64_t own = inWholeLines(plan_.bytesIn(result, sizes));
    made[result] = slab ? std::shared_ptr<char>(slab, static_cast<char*>(slab->memory.get()) + offset)
                        : device().heap().allocate(own);
    prepacked.add(result, made[result]);
    offset += own;
    for (const int32_t buffer : plan_.items(step->buffers)) {
      if (buffer < plan_.inputs()) inputs[buffer].data = addressOf(buffer);
    }
  }
  std::unique_ptr<Context> context = borrowContext();
  // No step has temporaries, so any memory will do as the arena.
  const SolRun run{.stage = &plan_->prepacking,
                   .sizes = sizes.data(),
                   .inputs = inputs.data(),
                   .placed = prepacked.addresses.data(),
                   .arena = made.begin()->second.get()};
  context->execution.execute(run, [&](const SolStep& step, const SolLaunch& launch) {
    if (missing.contains(&step)) context->queue.launch(launch);
  });
  context->queue.finish();
  giveBack(std::move(context));
  for (const auto& [buffer, memory] : made) cache.results[names[buffer]] = memory;
  return prepacked;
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
