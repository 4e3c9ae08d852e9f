// Runs the part of a plan that reads only frozen inputs, and shares its results between a model's plans.
#include <algorithm>
#include <ranges>
#include <set>
#include <utility>

#include "client/execution/context.h"
#include "support/crypto/digest.h"

namespace sol::client {
namespace {

// Results that only later steps of the prepacking read are freed once they take this much.
constexpr int64_t kMostIdleBytes = 16 << 20;

int64_t inWholeLines(int64_t bytes) { return (bytes + 63) / 64 * 64; }

// Host memory that lasts for as long as any part of it is held.
struct Slab {
  Slab(const SolRuntimePlugin& runtime, size_t bytes) : queue(runtime, 1), memory(queue.allocate(bytes)) {}

  Queue queue;
  DeviceMemory memory;
};

bool lasts(const FlatPlan& plan, int32_t buffer) { return plan.touches(plan.stages().front(), buffer); }

}  // namespace

std::vector<uint32_t> Executable::prepackedFrom() const {
  if (memory_ == Memory::Copied) return options_.frozen;
  const std::span touched = plan_.items(plan_->prepacking.touched);
  return {touched.begin(), std::ranges::lower_bound(touched, plan_.inputs())};
}

int64_t Executable::prepackedBytes(const PlanSizes& sizes) const {
  int64_t bytes = 0;
  for (const int32_t buffer : plan_.items(plan_->prepacking.outputs))
    bytes += lasts(plan_, buffer) ? inWholeLines(plan_.bytesIn(buffer, sizes)) : 0;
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
  const std::span steps = plan_.items<SolStep>(plan_->prepacking.steps);
  for (const SolStep& step : steps) {
    std::string recipe = fmt::format("{} on {}", symbols_[step.kernel], options_.device);
    for (const int32_t buffer : plan_.items(step.buffers)) recipe += " " + names[buffer];
    names[plan_.items(step.buffers).back()] = digest(recipe);
  }

  Memories memory(names.size());
  std::map<int32_t, const SolStep*> lastUses;  // Of the buffers of the steps that must run.
  std::vector<int32_t> made;                   // Those of their results that last.
  int64_t bytes = 0;
  for (const SolStep& step : std::views::reverse(steps)) {
    const int32_t result = plan_.items(step.buffers).back();
    if (!lasts(plan_, result) && !lastUses.contains(result)) continue;
    memory[result] = cache.results[names[result]].lock();
    if (memory[result]) continue;
    for (const int32_t buffer : plan_.items(step.buffers)) lastUses.emplace(buffer, &step);
    if (lasts(plan_, result)) bytes += inWholeLines(plan_.bytesIn(made.emplace_back(result), sizes));
  }
  std::set<const SolStep*> missing;
  for (const SolStep& step : steps) {
    if (const int32_t result = plan_.items(step.buffers).back(); lastUses.contains(result) && !memory[result])
      missing.insert(&step);
  }

  // On the host, the results share one allocation, so that they get huge pages.
  const std::shared_ptr<char> slab = memory_ == Memory::Host && !made.empty() ? allocate(bytes) : nullptr;
  for (int64_t offset = 0; const int32_t result : std::views::reverse(made)) {
    const int64_t own = inWholeLines(plan_.bytesIn(result, sizes));
    memory[result] =
        slab ? std::shared_ptr<char>(slab, slab.get() + std::exchange(offset, offset + own)) : allocate(own);
  }
  if (!made.empty()) runPrepacking(sizes, addressOf, missing, lastUses, memory);
  for (const int32_t result : made) cache.results[names[result]] = memory[result];
  Prepacked prepacked{std::vector<void*>(names.size())};
  for (const int32_t result : plan_.items(plan_->prepacking.outputs)) {
    if (lasts(plan_, result)) prepacked.add(result, memory[result]);
  }
  return prepacked;
}

std::shared_ptr<char> Executable::allocate(int64_t bytes) const {
  if (memory_ != Memory::Host) return device().heap().allocate(bytes);
  const auto slab = std::make_shared<Slab>(*options_.runtime, bytes);
  return {slab, static_cast<char*>(slab->memory.get())};
}

// A result that does not last gets its memory just before its step, so the launches are given their addresses here.
void Executable::runPrepacking(const PlanSizes& sizes, const AddressOf& addressOf,
                               const std::set<const SolStep*>& steps, const std::map<int32_t, const SolStep*>& lastUses,
                               Memories& memory) const {
  std::vector<SolView> inputs(plan_.inputs());
  for (const auto& [buffer, step] : lastUses) {
    if (buffer < plan_.inputs()) inputs[buffer].data = addressOf(buffer);
  }
  std::unique_ptr<Context> context = borrowContext();
  Memories idle;
  int64_t idleBytes = 0;
  const auto launch = [&](const SolStep& step, const SolLaunch& given) {
    if (!steps.contains(&step)) return;
    std::vector<void*> addresses;
    for (const int32_t buffer : plan_.items(step.buffers)) {
      const int64_t bytes = inWholeLines(plan_.bytesIn(buffer, sizes));
      if (buffer >= plan_.inputs() && !memory[buffer]) memory[buffer] = allocate(bytes);
      addresses.push_back(buffer < plan_.inputs() ? inputs[buffer].data : memory[buffer].get());
      if (buffer < plan_.inputs() || lasts(plan_, buffer) || lastUses.at(buffer) != &step) continue;
      idle.push_back(std::exchange(memory[buffer], nullptr));
      idleBytes += bytes;
    }
    context->queue.launch(given.kernel, addresses, {given.sizes, given.size_count});
    if (idleBytes < kMostIdleBytes) return;
    context->queue.finish();
    idle.clear();
    idleBytes = 0;
  };
  try {
    context->execution.visitLaunches({.stage = &plan_->prepacking, .sizes = sizes.data()}, launch);
  } catch (...) {
    context->queue.finish();  // Its launches must not outlive their memory.
    throw;
  }
  context->queue.finish();
  giveBack(std::move(context));
}

}  // namespace sol::client
