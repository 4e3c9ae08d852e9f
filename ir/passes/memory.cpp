// Temporaries whose lives do not overlap share a slot, which is as large as the largest of them.
#include <algorithm>

#include "ir/passes/passes.h"

namespace sol::ir {
namespace {

constexpr int64_t kAlignment = 64;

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

// The buffers that a step touches. One that it fills comes last.
std::vector<int> buffersOf(const Step& step) {
  if (const auto* repeat = std::get_if<Repeat>(&step)) return {repeat->initial, repeat->sequence, repeat->result};
  const auto* launch = std::get_if<Launch>(&step);
  return launch != nullptr ? launch->buffers : std::vector{std::get<Check>(step).buffer};
}

std::vector<size_t> lastUses(const Plan& plan) {
  std::vector<size_t> last(plan.buffers.size());
  std::vector<size_t> first(plan.buffers.size(), SIZE_MAX);
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    for (const int buffer : buffersOf(plan.steps[step])) {
      first[buffer] = std::min(first[buffer], step);
      last[buffer] = step;
    }
  }
  // What a loop takes from outside lasts to the loop's end.
  for (size_t step = 0; step < plan.steps.size(); ++step) {
    const auto* repeat = std::get_if<Repeat>(&plan.steps[step]);
    for (size_t buffer = 0; repeat != nullptr && buffer < last.size(); ++buffer) {
      if (first[buffer] <= step && last[buffer] >= step) last[buffer] = std::max(last[buffer], step + repeat->steps);
    }
  }
  return last;
}

// Returns the size of the arena for the steps from `begin` to `end`.
Size placeTemporaries(Plan& plan, const std::vector<size_t>& lastUse, size_t begin, size_t end) {
  std::vector<Slot> slots;
  std::map<int, size_t> slotOf;
  for (size_t step = begin; step < end; ++step) {
    const int buffer = buffersOf(plan.steps[step]).back();
    if (std::holds_alternative<Check>(plan.steps[step]) || buffer < plan.firstTemporary) continue;
    if (plan.buffers[buffer].image >= 0) continue;
    const Type& type = plan.buffers[buffer].type;
    const Size bytes = product(type.shape) * bytesOf(type.dtype);
    Slot* slot = bestSlot(slots, step, bytes.nominal());
    if (slot == nullptr) slot = &slots.emplace_back();
    *slot = {max(slot->bytes, bytes), lastUse[buffer]};
    slotOf[buffer] = slot - slots.data();
  }

  Shape offsets;
  Size bytes = 0;
  for (const Slot& slot : slots) {
    offsets.push_back(bytes);
    bytes = bytes + ceilDiv(slot.bytes, kAlignment) * kAlignment;
  }
  for (const auto& [buffer, slot] : slotOf) plan.buffers[buffer].offset = offsets[slot];
  return bytes;
}

// Until now each has had one of its own. They share one if that takes less memory than two do.
void shareImages(Plan& plan, const std::vector<size_t>& lastUse) {
  const auto area = [](const Image& image) { return image.width.nominal() * image.height.nominal(); };
  std::vector<Image> shared;
  std::vector<size_t> busyUntil;
  for (size_t step = 0; step < plan.steps.size() && !plan.images.empty(); ++step) {
    const int buffer = buffersOf(plan.steps[step]).back();
    if (plan.buffers[buffer].image < 0) continue;
    const Image& own = plan.images[plan.buffers[buffer].image];
    size_t slot = 0;
    Image both = own;
    for (; slot < shared.size(); ++slot) {
      both = {own.dtype, max(own.width, shared[slot].width), max(own.height, shared[slot].height)};
      if (busyUntil[slot] < step && shared[slot].dtype == own.dtype && area(both) <= area(own) + area(shared[slot]))
        break;
    }
    (slot == shared.size() ? shared.emplace_back() : shared[slot]) = slot == busyUntil.size() ? own : both;
    busyUntil.resize(shared.size());
    busyUntil[slot] = lastUse[buffer];
    plan.buffers[buffer].image = static_cast<int>(slot);
  }
  plan.images = std::move(shared);
}

}  // namespace

void planMemory(Plan& plan) {
  const std::vector<size_t> lastUse = lastUses(plan);
  shareImages(plan, lastUse);
  size_t end = plan.steps.size();
  for (auto stage = plan.backward.rbegin(); stage != plan.backward.rend(); ++stage) {
    stage->arenaBytes = placeTemporaries(plan, lastUse, stage->firstStep, end);
    end = stage->firstStep;
  }
  plan.arenaBytes = placeTemporaries(plan, lastUse, plan.preparation, end);
}

}  // namespace sol::ir
