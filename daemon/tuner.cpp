#include "daemon/tuner.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>

#include "sdk/wire.h"

namespace sol::daemon {
namespace {

using Clock = std::chrono::steady_clock;

constexpr double kTimingSeconds = 0.15;
// How much faster a rival must be to replace the heuristic schedule.
constexpr double kMargin = 0.02;
constexpr double kMarginWhenDisturbed = 0.15;

// The kernels that share one tuning record.
struct Problem {
  std::string name;
  std::vector<std::string> schedules;  // The heuristic one first.
  std::vector<KernelOrder*> kernels;
  double cost = 0;
};

std::vector<Problem> problemsOf(const KernelForge& forge, std::vector<KernelOrder>& kernels) {
  std::vector<Problem> problems;
  for (KernelOrder& kernel : kernels) {
    const Decoded<wire::Schedules> space(forge.run(TaskKind::SCHEDULES, encode<wire::SchedulesRequest>([&](auto out) {
                                                     forge.writeTarget(out.initTarget());
                                                     out.setKernel(dataOf(kernel.graph));
                                                     fillList(out.initSizes(kernel.sizes.size()), kernel.sizes);
                                                   })));
    if (space->getCandidates().size() == 0) continue;
    auto problem = std::ranges::find(problems, viewOf(space->getProblem()), &Problem::name);
    if (problem == problems.end()) {
      problem = problems.insert(problem, {space->getProblem(), {""}});
      for (const auto candidate : space->getCandidates()) problem->schedules.emplace_back(candidate);
    }
    problem->kernels.push_back(&kernel);
    problem->cost += space->getCost() * kernel.launches;
  }
  std::ranges::stable_sort(problems, std::greater<>(), &Problem::cost);
  return problems;
}

nlohmann::json runTrials(KernelForge& forge, const Problem& problem, double secondsLeft) {
  const KernelOrder& kernel = **std::ranges::max_element(problem.kernels, {}, &KernelOrder::launches);
  std::vector<BuiltKernel> rivals(problem.schedules.size());
  forge.services().compilers.forEach(
      rivals.size(), [&](size_t i) { rivals[i] = forge.build(kernel.hash, kernel.graph, problem.schedules[i]); });
  const Decoded<wire::Measurement> measured(forge.run(TaskKind::MEASURE, encode<wire::MeasureRequest>([&](auto out) {
                                                        forge.writeTarget(out.initTarget());
                                                        out.setRuntime(forge.device().runtime);
                                                        out.setKernel(dataOf(kernel.graph));
                                                        fillList(out.initSizes(kernel.sizes.size()), kernel.sizes);
                                                        out.setImage(dataOf(forge.link(rivals)));
                                                        auto symbols = out.initSymbols(rivals.size());
                                                        for (unsigned i = 0; i < rivals.size(); ++i)
                                                          symbols.set(i, rivals[i].symbol);
                                                        out.setSeconds(kTimingSeconds);
                                                        out.setLimitSeconds(std::clamp(secondsLeft, 1.0, 60.0));
                                                      })));

  const auto seconds = vectorOf<double>(measured->getSeconds());
  const size_t fastest = std::ranges::min_element(seconds) - seconds.begin();
  const bool clearly =
      seconds[fastest] < seconds[0] * (1 - (measured->getDisturbed() ? kMarginWhenDisturbed : kMargin));
  nlohmann::json record{{"winner", problem.schedules[clearly ? fastest : 0]},
                        {"provisional", measured->getDisturbed()}};
  for (size_t i = 0; i < seconds.size(); ++i) {
    if (std::isfinite(seconds[i]))
      record["trials"].push_back({{"schedule", problem.schedules[i]}, {"seconds", seconds[i]}});
  }
  return record;
}

}  // namespace

unsigned tune(KernelForge& forge, std::vector<KernelOrder>& kernels, double budgetSeconds, const Progress& progress) {
  const auto start = Clock::now();
  const auto secondsLeft = [&] { return budgetSeconds - std::chrono::duration<double>(Clock::now() - start).count(); };
  cache::Store& store = forge.services().store;
  const std::vector<Problem> problems = problemsOf(forge, kernels);
  unsigned trials = 0;
  for (size_t i = 0; i < problems.size(); ++i) {
    progress(i, problems.size());
    const cache::Key key = cache::tuningKey(problems[i].name, forge.target());
    std::optional<std::string> record = store.get(key);
    try {
      if (!record && secondsLeft() > 0) {
        record = forge.services().flights.share(key.hash(), [&](const Listener&) {
          if (auto stored = store.get(key)) return std::move(*stored);
          const nlohmann::json made = runTrials(forge, problems[i], secondsLeft());
          trials += made.at("trials").size();
          spdlog::info("tuned {}: {}", problems[i].name, made.dump());
          store.put(key, made.dump());
          return made.dump();
        });
      }
    } catch (const Error& error) {  // The heuristic schedule still serves.
      spdlog::warn("tuning {} failed: {}", problems[i].name, error.what());
    }
    if (!record) continue;
    const std::string winner = nlohmann::json::parse(*record).at("winner");
    for (KernelOrder* kernel : problems[i].kernels) kernel->schedule = winner;
  }
  if (!problems.empty()) progress(problems.size(), problems.size());
  return trials;
}

}  // namespace sol::daemon
