#include "daemon/tuning/tuner.h"

#include <spdlog/spdlog.h>

#include <cmath>
#include <numeric>

#include "sdk/dtype.h"
#include "support/text/text.h"
#include "timing/comparer.h"

namespace sol::daemon {
namespace {

using Reach = wire::SchedulesRequest::Reach;

constexpr double kTimingSeconds = 0.1;
constexpr double kMargin = 0.03;
constexpr size_t kCandidatesInRound = 8;
// After this many rounds in a row on a busy machine, a search that revisits gives up.
constexpr int kMostDisturbances = 4;

// The kernels that share one tuning record.
struct Problem {
  std::string name;
  std::string family;
  std::vector<int64_t> extents;
  std::vector<KernelJob*> kernels;
  double cost = 0;

  const KernelJob& sample() const { return **std::ranges::max_element(kernels, {}, &KernelJob::launches); }
};

// The sum over the extents of their difference in log2.
double distance(const std::vector<int64_t>& a, const std::vector<int64_t>& b) {
  const auto scale = [](int64_t extent) { return std::log2(1 + std::fabs(static_cast<double>(extent))); };
  if (a.size() != b.size()) return HUGE_VAL;
  return std::inner_product(a.begin(), a.end(), b.begin(), 0.0, std::plus<>(),
                            [&](int64_t x, int64_t y) { return std::fabs(scale(x) - scale(y)); });
}

class Tuner {
 public:
  Tuner(KernelBuilder& builder, GpuSelection& gpus, const TuningBudget& budget)
      : builder_(builder),
        gpus_(gpus),
        store_(builder.services().store),
        context_(builder.context()),
        budget_(budget) {}

  Tuning run(std::vector<KernelJob>& kernels, const FetchRecords& fetchRecords, const Progress& progress) {
    const std::vector<Problem> problems = problemsOf(kernels);
    tuning_.problems = problems.size();
    std::vector<cache::Key> keys;
    std::ranges::transform(problems, std::back_inserter(keys), [&](const Problem& each) { return keyOf(each); });
    fetchRecords(keys);
    // Every problem gets its likely candidates before any gets more.
    for (const Effort effort : std::set{std::min(budget_.effort, Effort::Likely), budget_.effort}) {
      for (size_t i = 0; i < problems.size(); ++i) {
        progress(i, problems.size());
        advance(problems[i], effort);
      }
    }
    for (const Problem& problem : problems) {
      const std::optional<TuningRecord> record = recordOf(problem);
      tuning_.unfinished += !record || record->provisional || record->effort < budget_.effort ? 1 : 0;
      if (!record) continue;
      tuning_.records.push_back(keyOf(problem).id());
      for (KernelJob* kernel : problem.kernels) kernel->schedule = record->winner;
    }
    if (!problems.empty()) progress(problems.size(), problems.size());
    return tuning_;
  }

 private:
  double secondsLeft() const { return budget_.seconds - secondsSince(start_); }
  cache::Key keyOf(const Problem& problem) const { return cache::tuningKey(problem.name, builder_.target()); }

  std::optional<TuningRecord> recordOf(const Problem& problem) const {
    const std::optional<cache::Hit> stored = store_.get(keyOf(problem), context_.user);
    return stored ? storedRecord(stored->value) : std::nullopt;
  }

  Decoded<wire::Schedules> spaceOf(const KernelJob& kernel, Reach reach, const std::string& around = "") const {
    return Decoded<wire::Schedules>(builder_.run(TaskKind::SCHEDULES, encode<wire::SchedulesRequest>([&](auto out) {
                                                   builder_.writeTarget(out.initTarget());
                                                   out.setKernel(dataOf(kernel.graph));
                                                   fillList(out.initSizes(kernel.sizes.size()), kernel.sizes);
                                                   out.setReach(reach);
                                                   out.setAround(around);
                                                 })));
  }

  std::vector<Problem> problemsOf(std::vector<KernelJob>& kernels) const {
    std::vector<Problem> problems;
    for (KernelJob& kernel : kernels) {
      if (kernel.prepacks) continue;
      const Decoded<wire::Schedules> space = spaceOf(kernel, Reach::LIKELY);
      if (space->getCandidates().size() == 0) continue;
      auto problem = std::ranges::find(problems, viewOf(space->getProblem()), &Problem::name);
      if (problem == problems.end()) {
        problem =
            problems.insert(problem, {space->getProblem(), space->getFamily(), vectorOf<int64_t>(space->getExtents())});
      }
      problem->kernels.push_back(&kernel);
      problem->cost += space->getCost() * kernel.launches;
    }
    std::ranges::stable_sort(problems, std::greater<>(), &Problem::cost);
    return problems;
  }

  void advance(const Problem& problem, Effort effort) {
    const auto wanted = [&](const std::optional<TuningRecord>& record) {
      return !record || (record->provisional ? budget_.revisits : record->effort < effort);
    };
    const auto next = [&](const Listener&) {
      if (const std::optional<TuningRecord> record = recordOf(problem); wanted(record)) round(problem, record, effort);
      return std::string();
    };
    const int patience = budget_.insists ? kMostDisturbances : 1;
    try {
      while (isMeasurable(builder_) && secondsLeft() > 0 && (!budget_.revisits || disturbances_ < patience) &&
             wanted(recordOf(problem)) && !unsaved_ && gpus_.secure(budget_.gpu)) {
        builder_.services().singleFlight.share(keyOf(problem).id(), context_, next);
      }
    } catch (const Error& error) {  // What is known so far still serves.
      context_.check();
      spdlog::warn("tuning {} failed: {}", problem.name, printable(error.what()));
    }
    tuning_.disturbed = disturbances_ >= patience || !gpus_.obstacle().empty();
  }

  // The winner of the machine's most similar problem. Empty if no candidate has won in the family.
  std::string nearestWinner(const Problem& problem) {
    if (!winners_) {
      std::vector<TuningRecord>& winners = winners_.emplace();
      store_.usageIndex().forEach(cache::Kind::Tuning, std::nullopt, [&](const cache::Entry& entry) {
        const std::optional<cache::Record> stored = store_.read(entry.id, std::nullopt);
        if (!stored || cache::tuningKey(cache::valueOf(stored->fields, "problem"), builder_.target()).id() != entry.id)
          return true;
        if (auto record = storedRecord(stored->value); record && !record->winner.empty())
          winners.push_back(std::move(*record));
        return true;
      });
    }
    std::pair<double, std::string> nearest{HUGE_VAL, ""};
    for (const TuningRecord& record : *winners_) {
      if (record.family == problem.family)
        nearest = std::min(nearest, {distance(record.extents, problem.extents), record.winner});
    }
    return nearest.second;
  }

  // The incumbent, and then those that have not been tried yet.
  std::vector<std::string> untried(const Problem& problem, const TuningRecord& record, Effort effort) {
    std::vector<std::string> found{record.winner};
    const auto add = [&](const std::string& schedule) {
      if (!record.hasTried(schedule) && std::ranges::count(found, schedule) == 0) found.push_back(schedule);
    };
    add("");
    if (record.effort == Effort::None) add(nearestWinner(problem));
    const Reach reach = record.effort == Effort::None ? Reach::LIKELY
                        : effort == Effort::Deep      ? Reach::NEIGHBOURS
                                                      : Reach::ALL;
    const Decoded<wire::Schedules> space = spaceOf(problem.sample(), reach, record.winner);
    for (const auto candidate : space->getCandidates()) add(candidate);
    found.resize(std::min(found.size(), kCandidatesInRound + 1));
    return found;
  }

  void round(const Problem& problem, const std::optional<TuningRecord>& known, Effort effort) {
    TuningRecord record = known && !known->provisional ? *known : TuningRecord();
    std::tie(record.family, record.extents) = std::tie(problem.family, problem.extents);
    const bool first = record.effort == Effort::None;
    const std::vector<std::string> schedules = untried(problem, record, effort);
    if (schedules.size() == 1) record.effort = effort;
    if (schedules.size() > 1) {
      const Verdict verdict = benchmark(problem.sample(), schedules);
      disturbances_ = verdict.disturbed ? disturbances_ + 1 : 0;
      for (size_t i = 0; i < schedules.size(); ++i) {
        const double seconds = verdict.seconds[i];
        if (std::isnan(seconds) || record.hasTried(schedules[i])) continue;
        ++tuning_.trials;
        record.trials.push_back({schedules[i], std::isfinite(seconds) ? std::optional(seconds) : std::nullopt});
      }
      if (verdict.disturbed && !first) return;
      record.winner = schedules[verdict.winner];
      record.provisional = verdict.disturbed;
      if (first) record.effort = Effort::Likely;
      if (verdict.winner != 0 && winners_) winners_->push_back(record);
      spdlog::info("tuned {}: {}", problem.name,
                   record.provisional      ? "provisionally"
                   : record.winner.empty() ? "heuristic"
                                           : printable(record.winner));
    }
    unsaved_ = !store_.put(keyOf(problem), textOf(toJson(record)), context_.user, {.replaces = true});
  }

  bool isComparedOnDevice(wire::Operand::Reader operand) const {
    const auto dtype = static_cast<DType>(operand.getDtype());
    const bool isPlain = operand.getTextureWidth() == 0 && isFloat(dtype) && dtype != DType::F64;
    return !builder_.device().uuid.empty() && operand.getIsOutput() && isPlain &&
           operand.getBytes() >= timing::kLeastComparedBytes;
  }

  BuiltKernel comparerFor(wire::DType dtype) {
    const std::string operand = encode<wire::Operand>([&](auto out) { out.setDtype(dtype); });
    return builder_.build(builder_.run(TaskKind::COMPARER, operand), "");
  }

  Verdict benchmark(const KernelJob& kernel, const std::vector<std::string>& schedules) {
    std::vector<BuiltKernel> candidates(schedules.size());
    Workers& workers = builder_.services().workers;
    workers.forEach(candidates.size(),
                    [&](size_t i) { candidates[i] = builder_.buildOrHeuristic(kernel.graph, schedules[i]); });
    const Decoded<wire::MeasureRequest> trial(kernel.trial);
    std::vector<BuiltKernel> linked = candidates;
    std::map<unsigned, std::string> comparers;
    for (unsigned i = 0; i < trial->getOperands().size(); ++i) {
      if (const auto operand = trial->getOperands()[i]; isComparedOnDevice(operand))
        comparers[i] = linked.emplace_back(comparerFor(operand.getDtype())).symbol;
    }
    const std::string code = builder_.link(linked);
    return judge(candidates.size(), [&](const std::vector<size_t>& chosen) {
      const std::string request = encode<wire::MeasureRequest>([&](auto out) {
        out.setThreads(builder_.target().threads);
        out.setOperands(trial->getOperands());
        for (const auto& [position, symbol] : comparers) out.getOperands()[position].setComparer(symbol);
        fillList(out.initSizes(kernel.sizes.size()), kernel.sizes);
        out.setCode(dataOf(code));
        auto symbols = out.initSymbols(chosen.size());
        for (unsigned i = 0; i < chosen.size(); ++i) symbols.set(i, candidates[chosen[i]].symbol);
        out.setSeconds(kTimingSeconds);
        out.setDevice(gpus_.index());
        out.setLimitSeconds(budget_.revisits ? 60 : std::clamp(secondsLeft(), 1.0, 60.0));
      });
      return builder_.time(TaskKind::MEASURE, request);
    });
  }

  KernelBuilder& builder_;
  GpuSelection& gpus_;
  cache::Store& store_;
  const RequestContext& context_;
  const TuningBudget budget_;
  const Clock::time_point start_ = Clock::now();
  std::optional<std::vector<TuningRecord>> winners_;
  int disturbances_ = 0;
  bool unsaved_ = false;  // The store is full, so trials would be in vain.
  Tuning tuning_;
};

}  // namespace

Tuning tune(KernelBuilder& builder, GpuSelection& gpus, const FetchRecords& fetchRecords,
            std::vector<KernelJob>& kernels, const TuningBudget& budget, const Progress& progress) {
  return Tuner(builder, gpus, budget).run(kernels, fetchRecords, progress);
}

// Trials run at normal priority, so nobody may ask for a crowd of threads.
bool isMeasurable(const KernelBuilder& builder) {
  return builder.device().remote ||
         (builder.device().runtimeFile && builder.target().threads <= 4 * std::thread::hardware_concurrency());
}

Verdict judge(size_t candidates, const Benchmark& benchmark) {
  Verdict verdict;
  const auto timed = [&](const std::vector<size_t>& chosen) {
    const Decoded<wire::Measurement> measured = benchmark(chosen);
    std::vector<double> seconds = vectorOf<double>(measured->getSeconds());
    if (seconds.size() != chosen.size())
      fail(SOL_INTERNAL, "{} of {} candidates were timed", seconds.size(), chosen.size());
    verdict.disturbed = verdict.disturbed || measured->getDisturbed();
    return seconds;
  };
  const auto clearly = [&](double candidate, double incumbent) {
    return !verdict.disturbed && candidate < incumbent * (1 - kMargin);
  };
  std::vector<size_t> all(candidates);
  std::iota(all.begin(), all.end(), 0);
  verdict.seconds = timed(all);
  size_t fastest = 0;
  for (const size_t i : all) fastest = verdict.seconds[i] < verdict.seconds[fastest] ? i : fastest;
  if (!clearly(verdict.seconds[fastest], verdict.seconds[0])) return verdict;
  // The fastest of many is likely to have been lucky.
  const std::vector<double> again = timed({0, fastest});
  if (clearly(again[1], again[0])) verdict.winner = fastest;
  return verdict;
}

}  // namespace sol::daemon
