#include "daemon/compile/plan_maker.h"

#include "sdk/schemas/plan.capnp.h"
#include "support/crypto/digest.h"
#include "support/text/text.h"

namespace sol::daemon {
namespace {

constexpr unsigned kMaxThreads = 4096;
constexpr size_t kLongestOptions = 256;
constexpr double kBenchmarkSeconds = 1.5;
// The names of the candidates in a benchmark of whole plans. The tuned plan's name is empty.
constexpr const char* kHeuristic = "heuristic schedules";
constexpr const char* kOtherLayouts = "other layouts";

cache::Target targetOf(const Plugins& plugins, cache::User user, wire::CompileOptions::Reader options) {
  cache::Target target = plugins.device(options, user).target;
  target.threads = options.getThreads();
  target.determinism = options.getDeterminism();
  target.options = options.getCompilerOptions();
  if (target.options.size() > kLongestOptions || printable(target.options) != target.options)
    fail(SOL_INVALID, "compiler options are one line of at most {} bytes", kLongestOptions);
  if (target.threads < 1 || target.threads > kMaxThreads) {
    fail(SOL_INVALID, "a plan needs from 1 to {} threads, not {}", kMaxThreads, target.threads);
  }
  return target;
}

std::string canonical(wire::CompileOptions::Reader options) {
  const auto words = capnp::canonicalize(options);
  return {words.asChars().begin(), words.asChars().size()};
}

Progress progressOf(const char* stage, const Listener& listener) {
  return [stage, &listener](size_t done, size_t total) { listener(progressMessage(stage, done, total)); };
}

// An Executable's notes. Every user of the plan reads them.
std::string planNotes(const std::vector<KernelJob>& jobs, const std::vector<BuiltKernel>& kernels) {
  Json notes{{"kernels", Json::array()}};
  for (size_t i = 0; i < jobs.size(); ++i) {
    notes["kernels"].push_back({{"symbol", kernels[i].symbol},
                                {"operators", jobs[i].operators},
                                {"output", jobs[i].output},
                                {"launches", jobs[i].launches},
                                {"schedule", kernels[i].schedule.empty() ? "heuristic" : kernels[i].schedule},
                                {"ends", jobs[i].ends}});
  }
  return textOf(notes);
}

void unseen(size_t /*done*/, size_t /*total*/) {}

}  // namespace

struct PlanMaker::Draft {
  std::shared_ptr<const Decoded<wire::Lowered>> lowered;
  std::vector<KernelJob> jobs;
  std::vector<BuiltKernel> kernels;
  std::string executable;
};

cache::Key planKeyOf(const Plugins& plugins, cache::User user, const std::string& hash,
                     wire::CompileOptions::Reader options) {
  const cache::Target target = targetOf(plugins, user, options);
  cache::Fields spelt{
      {"device", options.getDevice()},
      {"autotuning", options.getAutotuning() ? "on" : "off"},
      {"determinism", std::to_string(options.getDeterminism())},
      {"freeze", options.getFrozen().size() > 0 ? "on" : "off"},
      {"precision", options.hasPrecision() ? clipped(viewOf(options.getPrecision().getDtype()), 16) : "float32"},
      {"layouts", options.getKeepLayouts() ? "row-major" : "chosen"}};
  if (options.hasRemote()) spelt.emplace_back("remote", target.model);
  return cache::planKey(hash, target, canonical(options), std::move(spelt));
}

std::string progressMessage(const char* stage, size_t done, size_t total) {
  return encode<wire::DaemonMessage>([&](auto out) {
    auto progress = out.initProgress();
    progress.setStage(stage);
    progress.setDone(done);
    progress.setTotal(total);
  });
}

PlanMaker::PlanMaker(CompileServices& services, const Plugins& plugins, const RequestContext& context, std::string hash,
                     std::string_view recipe, Listener client)
    : services_(services),
      plugins_(plugins),
      context_(context),
      hash_(std::move(hash)),
      recipe_(recipe),
      builder_(services, context, plugins.device(recipe_->getOptions(), context.user),
               targetOf(plugins, context.user, recipe_->getOptions()), std::move(client)),
      sharing_(services.store, services.remote, context, key(), builder_.device(),
               recipe_->getOptions().getAutotuning()) {}

cache::Key PlanMaker::key() const { return planKeyOf(plugins_, context_.user, hash_, recipe_->getOptions()); }

cache::Key PlanMaker::benchmarkKey() const {
  return cache::tuningKey(fmt::format("network {} {}", hash_, digest(canonical(recipe_->getOptions()))),
                          builder_.target());
}

PlanMaker::Draft PlanMaker::lower(std::string_view network, bool otherLayouts) const {
  const std::string request = encode<wire::LowerRequest>([&](auto out) {
    out.setNetwork(dataOf(network));
    out.setDescription(*Decoded<wire::Description>(builder_.device().plugin->description));
    if (builder_.target().extensions.empty()) out.getDescription().setPairsBFloat(false);
    out.setRecipe(*recipe_);
    out.setOtherLayouts(otherLayouts);
    out.setTextureWidth(builder_.device().textureWidth);
    out.setTextureHeight(builder_.device().textureHeight);
  });
  Draft draft{std::make_shared<const Decoded<wire::Lowered>>(builder_.run(TaskKind::LOWER, request))};
  for (const auto kernel : (*draft.lowered)->getKernels()) {
    draft.jobs.push_back({std::string(viewOf(kernel.getGraph())), vectorOf<int64_t>(kernel.getSizes()),
                          kernel.getLaunches(), kernel.getOperators(), kernel.getOutput(), kernel.getEnds(),
                          kernel.getPrepacks(),
                          encode<wire::MeasureRequest>([&](auto out) { out.setOperands(kernel.getOperands()); })});
  }
  return draft;
}

void PlanMaker::build(Draft& draft, const Progress& progress) {
  std::vector<cache::Key> keys;
  keys.reserve(draft.jobs.size());
  for (const KernelJob& job : draft.jobs) keys.push_back(builder_.keyOf(job.graph, job.schedule));
  sharing_.fetchKernels(keys);
  draft.kernels.resize(draft.jobs.size());
  std::mutex mutex;
  size_t done = 0;
  services_.workers.forEach(draft.jobs.size(), [&](size_t i) {
    draft.kernels[i] = builder_.buildOrHeuristic(draft.jobs[i].graph, draft.jobs[i].schedule);
    const std::scoped_lock lock(mutex);
    progress(++done, draft.jobs.size());
  });
  draft.executable = encode<wire::Executable>([&](auto out) {
    out.setPlan((*draft.lowered)->getPlan());
    out.setRuntime(builder_.device().runtime);
    out.setThreads(builder_.target().threads);
    auto symbols = out.initSymbols(draft.kernels.size());
    for (unsigned i = 0; i < symbols.size(); ++i) symbols.set(i, draft.kernels[i].symbol);
    out.setNotes(planNotes(draft.jobs, draft.kernels));
    out.setCode(dataOf(builder_.link(draft.kernels)));
  });
}

// Times whole plans, because a kernel's trial cannot see what its layout or threading costs the next kernel.
std::string PlanMaker::benchmarkPlans(std::string_view network, const TuningBudget& budget, const Draft& tuned,
                                      Tuning& tuning) {
  std::vector<std::pair<std::string, Draft>> candidates{{"", tuned}, {kHeuristic, lower(network, false)}};
  if (!recipe_->getOptions().getKeepLayouts()) {
    Draft& other = candidates.emplace_back(kOtherLayouts, lower(network, true)).second;
    tune(builder_, gpus_, fetchRecords_, other.jobs, {}, unseen);
  }
  for (auto& [name, draft] : candidates) build(draft, unseen);
  const Benchmark benchmark = [&](const std::vector<size_t>& chosen) {
    const std::string request = encode<wire::PlanBenchmark>([&](auto out) {
      auto plans = out.initExecutables(chosen.size());
      for (unsigned i = 0; i < plans.size(); ++i) plans.set(i, dataOf(candidates[chosen[i]].second.executable));
      out.setSymbols((*tuned.lowered)->getSymbols());
      out.setSeconds(kBenchmarkSeconds);
      out.setDevice(gpus_.index());
    });
    return builder_.time(TaskKind::BENCHMARK_PLANS, request);
  };
  TuningRecord record{.effort = budget.effort};
  try {
    // The heuristic schedules are the incumbent, so that tuning never makes a plan slower.
    std::swap(candidates[0], candidates[1]);
    const Verdict verdict = judge(candidates.size(), benchmark);
    const bool tunedHolds = verdict.winner == 0 && verdict.seconds[1] <= verdict.seconds[0];
    record.winner = candidates[tunedHolds ? 1 : verdict.winner].first;
    for (size_t i = 0; i < candidates.size(); ++i) record.trials.push_back({candidates[i].first, verdict.seconds[i]});
    tuning.trials += candidates.size();
    tuning.disturbed = verdict.disturbed;
  } catch (const Error& error) {
    context_.check();
    spdlog::info("{} is not timed as a whole: {}", abbreviated(hash_), printable(error.what()));
  }
  if (tuning.disturbed) {
    ++tuning.unfinished;
    return "";
  }
  services_.store.put(benchmarkKey(), textOf(toJson(record)), context_.user, {.replaces = true});
  return record.winner;
}

PlanMaker::Made PlanMaker::make(std::string_view network, const TuningBudget& budget, cache::Details details,
                                const Listener& listener) {
  const auto start = Clock::now();
  Made made;
  Draft draft;
  if (!recipe_->getOptions().getAutotuning()) {
    draft = lower(network, false);
  } else {
    sharing_.fetchRecords({benchmarkKey()});
    const std::optional<cache::Hit> stored = services_.store.get(benchmarkKey(), context_.user);
    const TuningRecord known = (stored ? storedRecord(stored->value) : std::nullopt).value_or(TuningRecord());
    const bool benchmarks = budget.effort >= Effort::Deep && known.effort < budget.effort;
    draft = lower(network, known.winner == kOtherLayouts && !benchmarks);
    made.tuning = tune(builder_, gpus_, fetchRecords_, draft.jobs, budget, progressOf("tuning", listener));
    std::string choice = benchmarks ? "" : known.winner;
    if (benchmarks && made.tuning.unfinished == 0 && isMeasurable(builder_) && gpus_.secure(budget.gpu))
      choice = benchmarkPlans(network, budget, draft, made.tuning);
    if (choice == kHeuristic) draft = lower(network, false);
    if (benchmarks && choice == kOtherLayouts) {
      draft = lower(network, true);
      made.tuning.records = tune(builder_, gpus_, fetchRecords_, draft.jobs, {}, unseen).records;
    }
    made.tuning.records.push_back(benchmarkKey().id());
  }
  gpus_.leave();
  made.untuned = gpus_.obstacle();
  build(draft, progressOf("compiling", listener));
  made.executable = std::move(draft.executable);
  made.kernelsCompiled = std::ranges::count_if(draft.kernels, &BuiltKernel::compiledHere);
  made.kernelHits = draft.kernels.size() - made.kernelsCompiled;
  made.seconds = secondsSince(start);

  std::ranges::transform(draft.kernels, std::back_inserter(details.parts), &BuiltKernel::symbol);
  details.parts.insert(details.parts.end(), made.tuning.records.begin(), made.tuning.records.end());
  details.parts.push_back(cache::networkKey(hash_).id());
  details.seconds += made.seconds;
  details.recipe = encode<wire::Recipe>([&](auto out) {
    out.setOptions(recipe_->getOptions());

    out.setDimensions(recipe_->getDimensions());
    out.setUnfinished(made.tuning.unfinished > 0 && isMeasurable(builder_));
    out.setDeferred(budget.seconds <= 0);
    out.setEffort(static_cast<uint8_t>(made.tuning.unfinished == 0 ? budget.effort : Effort::None));
  });
  if (details.replaces) context_.check();
  made.kept = services_.store.put(key(), made.executable, context_.user, details);
  sharing_.publish({key(), made.executable, details});
  if (isUnfinished(details.recipe) && !builder_.device().remote)
    services_.backlog.add({context_.user, key().id(), budget.gpu});
  services_.activity.update([&](Activity::Totals& totals) {
    totals.kernelsCompiled += made.kernelsCompiled;
    totals.tuningTrials += made.tuning.trials;
  });
  return made;
}

}  // namespace sol::daemon
