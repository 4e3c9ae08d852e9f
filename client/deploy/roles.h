// Decides what each buffer of a target's plans holds, and which constants the plans share.
#pragma once

#include <algorithm>
#include "client/deploy/ports.h"
#include "client/deploy/weights.h"
#include "runtime/deployed/tables.h"

namespace sol::deploy {

// One of a module's plans, as it was compiled for one target.
struct CompiledPlan {
  bool reads(int32_t input) const {
    return plan.touches(plan->prepacking, input) || plan.touches(plan.stages().front(), input) ||
           std::ranges::count(results, input) > 0;
  }

  const FrozenModel& frozen;
  FlatPlan plan;
  std::vector<int64_t> results;  // The buffer of each output.
  PlanSizes example;
  std::vector<std::string> symbols;
  std::string tables;  // The plan's bytes.
  std::string code;
  std::string runtime;
  int64_t threads;
};

// `message` is the daemon's Executable.
CompiledPlan compiledPlanOf(const FrozenModel& frozen, const std::string& message);

// A prepacked tensor is identified by its recipe: the kernel that makes it, and the constants that the kernel reads.
// Plans share it if their recipes are equal.
class RoleAssigner {
 public:
  explicit RoleAssigner(const SharedWeights& weights) : weights_(weights) {}

  // To be called for each of the target's plans, in order.
  std::vector<SolRole> assign(const CompiledPlan& compiled);
  const std::vector<SolConstantRow>& constants() const { return constants_; }

 private:
  SolRole constant(const std::string& recipe, int64_t bytes, int64_t weight);

  const SharedWeights& weights_;
  int64_t plans_ = 0;
  std::vector<SolConstantRow> constants_;
  std::map<std::string, int32_t> byRecipe_;
};

}  // namespace sol::deploy
