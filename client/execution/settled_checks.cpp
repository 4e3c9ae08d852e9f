#include "client/execution/settled_checks.h"

#include <algorithm>

namespace sol::client {
namespace {

constexpr size_t kMostSizes = 1024;

bool readsCondition(const SolStep& step) {
  return step.kind == SOL_STEP_CHECK || step.kind == SOL_STEP_WHILE || step.kind == SOL_STEP_IF;
}

// How many of the step's buffers, which are its last, it writes.
size_t outputsOf(const SolStep& step) {
  if (step.kind == SOL_STEP_LAUNCH || step.kind == SOL_STEP_CALL) return step.outputs;
  return step.kind == SOL_STEP_COPY || step.kind == SOL_STEP_VIEW ? 1 : 0;
}

bool checksOnlySizes(const FlatPlan& plan) {
  const auto steps = plan.items<SolStep>(plan.stages().front().steps);
  std::vector<int> writers(plan.buffers().size());  // One of several may write only a part.
  for (const SolStep& step : steps) {
    for (const int32_t buffer : plan.items(step.buffers).last(outputsOf(step))) ++writers[buffer];
  }
  std::vector<bool> isFromSizes(writers.size());
  const auto wasFromSizes = [&](int32_t buffer) -> bool { return isFromSizes[buffer]; };
  for (const SolStep& step : steps) {
    const std::span buffers = plan.items(step.buffers);
    const bool readsSizes = std::ranges::all_of(buffers.first(buffers.size() - outputsOf(step)), wasFromSizes);
    if (step.body > 0 || (readsCondition(step) && !readsSizes)) return false;
    for (const int32_t buffer : buffers.last(outputsOf(step)))
      isFromSizes[buffer] = step.kind == SOL_STEP_LAUNCH && readsSizes && writers[buffer] == 1;
  }
  return true;
}

}  // namespace

SettledChecks::SettledChecks(const FlatPlan& plan) {
  for (const SolStage& stage : plan.stages())
    reads_.push_back(std::ranges::any_of(plan.items<SolStep>(stage.steps), readsCondition));
  canSettle_ = reads_.front() && checksOnlySizes(plan);
}

bool SettledChecks::holdAt(const PlanSizes& sizes) const {
  const std::scoped_lock lock(mutex_);
  return passed_.contains(sizes);
}

void SettledChecks::notePass(const PlanSizes& sizes) {
  if (!canSettle_) return;
  const std::scoped_lock lock(mutex_);
  if (passed_.size() == kMostSizes) passed_.clear();
  passed_.insert(sizes);
}

}  // namespace sol::client
