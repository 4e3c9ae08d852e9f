#include "client/deploy/roles.h"

#include <algorithm>

#include "sdk/schemas/plan.capnp.h"
#include "sdk/wire.h"

namespace sol::deploy {

CompiledPlan compiledPlanOf(const FrozenModel& frozen, const std::string& message) {
  const Decoded<wire::Executable> executable(message);
  FlatPlan plan(viewOf(executable->getPlan()));
  std::vector<int64_t> results = requireDeployable(frozen, plan);
  PlanSizes example =
      plan.sizesWith([&](const SolSymbol& symbol) { return frozen.source(symbol.input).array.shape.at(symbol.axis); });
  std::vector<std::string> symbols;
  for (const auto symbol : executable->getSymbols()) symbols.emplace_back(viewOf(symbol));
  return {frozen,
          std::move(plan),
          std::move(results),
          std::move(example),
          std::move(symbols),
          std::string(viewOf(executable->getPlan())),
          std::string(viewOf(executable->getCode())),
          std::string(viewOf(executable->getRuntime())),
          executable->getThreads()};
}

SolRole RoleAssigner::constant(const std::string& recipe, int64_t bytes, int64_t weight) {
  const auto [entry, isNew] = byRecipe_.try_emplace(recipe, constants_.size());
  if (isNew) constants_.push_back({.bytes = bytes, .weight = weight, .maker = plans_});
  return {SOL_ROLE_CONSTANT, entry->second};
}

std::vector<SolRole> RoleAssigner::assign(const CompiledPlan& compiled) {
  const FrozenModel& frozen = compiled.frozen;
  const FlatPlan& plan = compiled.plan;
  const auto callsUse = [&](int32_t buffer) {
    return plan.touches(plan.stages().front(), buffer) || std::ranges::count(compiled.results, buffer) > 0;
  };
  std::vector<SolRole> roles(plan.buffers().size());
  for (int32_t i = 0; i < plan.inputs(); ++i) {
    if (frozen.isInput(i)) {
      roles[i] = {callsUse(i) ? SOL_ROLE_INPUT : SOL_ROLE_UNREAD_INPUT, static_cast<int32_t>(frozen.sources[i])};
    } else if (frozen.isWeight(i) && !weights_.has(frozen.source(i))) {
      roles[i] = constant("omitted", 0, -1);
    } else if (frozen.isWeight(i)) {
      const int64_t weight = weights_.numberOf(frozen.source(i));
      roles[i] = constant(std::to_string(weight), plan.bytesIn(i, compiled.example), weight);
    } else {
      const StateUse& use = frozen.stateAt(i);
      roles[i] = {SOL_ROLE_STATE, static_cast<int32_t>(use.number)};
      if (use.update >= 0) roles.at(use.update) = {SOL_ROLE_NEW_STATE, roles[i].number};
    }
  }
  for (int32_t number = 0; const int64_t buffer : compiled.results) {
    if (roles[buffer].kind == SOL_ROLE_TEMPORARY) roles[buffer] = {SOL_ROLE_OUTPUT, number};
    ++number;
  }
  for (const SolStep& step : plan.items<SolStep>(plan->prepacking.steps)) {
    std::string recipe = compiled.symbols.at(step.kernel);
    for (const int32_t buffer : plan.items(step.buffers)) {  // The inputs come first, and have their roles by now.
      if (roles[buffer].kind == SOL_ROLE_TEMPORARY)
        roles[buffer] = constant(recipe, plan.bytesIn(buffer, compiled.example), -1);
      recipe += fmt::format(" {}", roles[buffer].number);
    }
  }
  for (int32_t i = 0; i < std::ssize(roles); ++i) {
    if (roles[i].kind == SOL_ROLE_CONSTANT && callsUse(i)) constants_[roles[i].number].lasting = 1;
  }
  ++plans_;
  return roles;
}

}  // namespace sol::deploy
