// Some checks read no tensor, as when a model tests positions that it has counted itself. Once those have passed at
// some sizes they always will, so the host need not wait for a GPU to repeat them.
#pragma once

#include <mutex>
#include <set>

#include "support/host/execution.h"

namespace sol::client {

class SettledChecks {
 public:
  explicit SettledChecks(const FlatPlan& plan);

  // Whether the forward pass has checks, and all are known to pass at these sizes.
  bool holdAt(const PlanSizes& sizes) const;
  // Whether the host has to read a value in order to run the stage.
  bool waitsIn(size_t stage, const PlanSizes& sizes) const { return reads_.at(stage) && (stage > 0 || !holdAt(sizes)); }
  void notePass(const PlanSizes& sizes);

 private:
  std::vector<bool> reads_;  // For each stage, whether it has a check, a branch or a loop with a condition.
  bool canSettle_ = false;
  mutable std::mutex mutex_;
  std::set<PlanSizes> passed_;
};

}  // namespace sol::client
