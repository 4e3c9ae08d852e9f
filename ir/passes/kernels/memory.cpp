// Temporaries whose lives do not overlap share a slot, which is as large as the largest of them.
#include <algorithm>
#include <utility>

#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

constexpr int64_t kAlignment = 64;
constexpr int64_t kLibraryAlignment = 256;

struct Slot {
  Size bytes;
  size_t busyUntil;
};

// The smallest free slot that is large enough, or else the largest. Null if none is free.
Slot* bestSlot(std::vector<Slot>& slots, size_t step, int64_t bytes) {
  const auto misfit = [&](const Slot& slot) {
    const int64_t spare = slot.bytes.nominal() - bytes;
    return std::pair(spare < 0, std::abs(spare));
  };
  Slot* best = nullptr;
  for (Slot& slot : slots) {
    if (slot.busyUntil < step && (best == nullptr || misfit(slot) < misfit(*best))) best = &slot;
  }
  return best;
}

std::vector<size_t> lastUses(const Plan& plan) {
  std::vector<size_t> last(plan.buffers.size());
  std::vector<size_t> first(plan.buffers.size(), SIZE_MAX);
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    for (const int buffer : plan.steps[step].buffers) {
      first[buffer] = std::min(first[buffer], step);
      last[buffer] = step;
    }
  }
  // What a loop takes from outside lasts to the loop's end.
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    const size_t end = step + plan.steps[step].body;
    for (size_t buffer = 0; end > step && buffer < last.size(); ++buffer) {
      if (first[buffer] <= step && last[buffer] >= step) last[buffer] = std::max(last[buffer], end);
    }
  }
  // A buffer lasts as long as any view that may come to have its address.
  for (bool changed = true; std::exchange(changed, false);) {
    for (const Step& step : plan.steps) {
      if (step.kind != SOL_STEP_VIEW || last[step.buffers[0]] >= last[step.buffers[1]]) continue;
      last[step.buffers[0]] = last[step.buffers[1]];
      changed = true;
    }
  }
  return last;
}

// Tells each call which of the earlier calls' results are dead, so that the library can reuse their memory.
void releaseCallResults(Plan& plan, const std::vector<size_t>& lastUse, size_t begin, size_t end) {
  std::set<int> held;
  for (size_t number = begin; number < end; ++number) {
    Step& step = plan.steps[number];
    if (step.kind != SOL_STEP_CALL) continue;
    for (const int buffer : std::set(held)) {
      if (lastUse[buffer] >= number) continue;
      step.sizes.emplace_back(buffer);
      held.erase(buffer);
    }
    for (const int buffer : std::span(step.buffers).last(step.outputs)) {
      if (buffer >= plan.firstTemporary && plan.buffers[buffer].isView) held.insert(buffer);
    }
  }
}

// Returns the size of the arena for the steps from `begin` to `end`.
Size placeTemporaries(Plan& plan, const std::vector<size_t>& lastUse, size_t begin, size_t end) {
  releaseCallResults(plan, lastUse, begin, end);
  const bool calls = std::ranges::count(plan.steps, SOL_STEP_CALL, &Step::kind) > 0;
  const int64_t alignment = calls ? kLibraryAlignment : kAlignment;
  std::vector<Slot> slots;
  std::map<int, size_t> slotOf;
  for (size_t step = begin; step < end; ++step) {
    for (const int number : plan.steps[step].buffers) {
      const Buffer& buffer = plan.buffers[number];
      const bool liesElsewhere =
          number < plan.firstTemporary || buffer.parameter || buffer.texture >= 0 || buffer.isView;
      if (liesElsewhere || slotOf.contains(number)) continue;
      const Size bytes = product(buffer.type.shape) * bytesOf(buffer.type.dtype);
      Slot* slot = bestSlot(slots, step, bytes.nominal());
      if (slot == nullptr) slot = &slots.emplace_back();
      *slot = {max(slot->bytes, bytes), lastUse[number]};
      slotOf[number] = slot - slots.data();
    }
  }

  Shape offsets;
  Size bytes = 0;
  for (const Slot& slot : slots) {
    offsets.push_back(bytes);
    bytes = bytes + ceilDiv(slot.bytes, alignment) * alignment;
  }
  for (const auto& [buffer, slot] : slotOf) plan.buffers[buffer].offset = offsets[slot];
  return bytes;
}

// On entry, each buffer has its own texture. Two with disjoint lifetimes share one, unless that takes more memory.
void shareTextures(Plan& plan, const std::vector<size_t>& lastUse) {
  const auto area = [](const Texture& texture) { return texture.width.nominal() * texture.height.nominal(); };
  std::vector<Texture> shared;
  std::vector<size_t> busyUntil;
  for (size_t step = 0; step < plan.steps.size() && !plan.textures.empty(); ++step) {
    const int buffer = plan.steps[step].buffers.back();
    if (plan.buffers[buffer].texture < 0 || !plan.steps[step].isLaunch()) continue;
    const Texture& own = plan.textures[plan.buffers[buffer].texture];
    size_t slot = 0;
    Texture both = own;
    for (; slot < shared.size(); ++slot) {
      both = {own.dtype, max(own.width, shared[slot].width), max(own.height, shared[slot].height)};
      const bool available = busyUntil[slot] < step && shared[slot].dtype == own.dtype;
      if (available && area(both) <= area(own) + area(shared[slot])) break;
    }
    if (slot == shared.size()) {
      shared.push_back(own);
    } else {
      shared[slot] = both;
    }
    busyUntil.resize(shared.size());
    busyUntil[slot] = lastUse[buffer];
    plan.buffers[buffer].texture = static_cast<int>(slot);
  }
  plan.textures = std::move(shared);
}

}  // namespace

void planMemory(Plan& plan) {
  const std::vector<size_t> lastUse = lastUses(plan);
  shareTextures(plan, lastUse);
  size_t end = plan.steps.size();
  for (auto stage = plan.backward.rbegin(); stage != plan.backward.rend(); ++stage) {
    stage->arenaBytes = placeTemporaries(plan, lastUse, stage->firstStep, end);
    end = stage->firstStep;
  }
  plan.arenaBytes = placeTemporaries(plan, lastUse, plan.prepacking, end);
}

}  // namespace sol::ir
