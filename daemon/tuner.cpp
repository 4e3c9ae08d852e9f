#include "daemon/tuner.h"

#include <spdlog/spdlog.h>

#include <algorithm>
#include <cmath>
#include <nlohmann/json.hpp>
#include <thread>

#include "sdk/text.h"
#include "sdk/wire.h"

namespace sol::daemon {
namespace {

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
  Workers& workers = forge.services().workers;
  workers.forEach(rivals.size(), [&](size_t i) { rivals[i] = forge.build(kernel.graph, problem.schedules[i]); });
  const std::string request = encode<wire::MeasureRequest>([&](auto out) {
    forge.writeTarget(out.initTarget());
    out.setKernel(dataOf(kernel.graph));
    fillList(out.initSizes(kernel.sizes.size()), kernel.sizes);
    out.setImage(dataOf(forge.link(rivals)));
    auto symbols = out.initSymbols(rivals.size());
    for (unsigned i = 0; i < rivals.size(); ++i) symbols.set(i, rivals[i].symbol);
    out.setSeconds(kTimingSeconds);
    out.setLimitSeconds(std::clamp(secondsLeft, 1.0, 60.0));
  });
  const Decoded<wire::Measurement> measured(
      workers.run(forge.ticket(), TaskKind::MEASURE, forge.device().runtimeFile.get(), request));

  const auto seconds = vectorOf<double>(measured->getSeconds());
  if (seconds.size() != rivals.size()) fail(SOL_INTERNAL, "{} of {} rivals were timed", seconds.size(), rivals.size());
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

Tuning tune(KernelForge& forge, std::vector<KernelOrder>& kernels, double budgetSeconds, const Progress& progress) {
  const auto start = Clock::now();
  const auto secondsLeft = [&] { return budgetSeconds - secondsSince(start); };
  // Trials run at normal priority, so nobody may ask for a crowd of threads.
  const bool measurable =
      forge.device().runtimeFile && forge.target().threads <= 4 * std::thread::hardware_concurrency();
  cache::Store& store = forge.services().store;
  const Ticket& ticket = forge.ticket();
  const std::vector<Problem> problems = problemsOf(forge, kernels);
  Tuning tuning;
  for (size_t i = 0; i < problems.size(); ++i) {
    progress(i, problems.size());
    const cache::Key key = cache::tuningKey(problems[i].name, forge.target());
    const auto measure = [&](const Listener&) {
      if (auto stored = store.get(key, ticket.user)) return std::move(stored->value);
      const nlohmann::json made = runTrials(forge, problems[i], secondsLeft());
      tuning.trials += made.at("trials").size();
      spdlog::info("tuned {}: {}", problems[i].name, made.dump());
      store.put(key, made.dump(), ticket.user);
      return made.dump();
    };
    std::string record;
    try {
      if (auto stored = store.get(key, ticket.user)) record = std::move(stored->value);
      if (record.empty() && measurable && secondsLeft() > 0)
        record = forge.services().flights.share(key.id(), ticket, measure);
    } catch (const Error& error) {  // The heuristic schedule still serves.
      ticket.check();
      spdlog::warn("tuning {} failed: {}", problems[i].name, printable(error.what()));
    }
    if (record.empty()) continue;
    tuning.records.push_back(key.id());
    const std::string winner = nlohmann::json::parse(record).at("winner");
    for (KernelOrder* kernel : problems[i].kernels) kernel->schedule = winner;
  }
  if (!problems.empty()) progress(problems.size(), problems.size());
  return tuning;
}

}  // namespace sol::daemon
