#include "daemon/plan_maker.h"

#include <spdlog/spdlog.h>

#include <algorithm>

#include "daemon/explanations.h"
#include "sdk/digest.h"
#include "sdk/text.h"

namespace sol::daemon {
namespace {

constexpr unsigned kMaxThreads = 4096;
constexpr size_t kLongestOptions = 256;
constexpr double kContestSeconds = 1.5;
// The winners of a contest between whole plans, beside the tuned one.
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

void unseen(size_t /*done*/, size_t /*total*/) {}

}  // namespace

struct PlanMaker::Draft {
  std::shared_ptr<const Decoded<wire::Lowered>> lowered;
  std::vector<KernelOrder> orders;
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

bool isUnfinished(std::string_view recipe) {
  try {
    return !recipe.empty() && Decoded<wire::Recipe>(recipe)->getUnfinished();
  } catch (...) {  // An imported one may be anything.
    return false;
  }
}

PlanMaker::PlanMaker(Services& services, const Plugins& plugins, const Ticket& ticket, std::string hash,
                     std::string_view recipe, Listener client)
    : services_(services),
      plugins_(plugins),
      ticket_(ticket),
      hash_(std::move(hash)),
      recipe_(recipe),
      forge_(services, ticket, plugins.device(recipe_->getOptions(), ticket.user),
             targetOf(plugins, ticket.user, recipe_->getOptions()), std::move(client)),
      sharing_(services, ticket, key(), forge_.device(), recipe_->getOptions().getAutotuning()) {}

cache::Key PlanMaker::key() const { return planKeyOf(plugins_, ticket_.user, hash_, recipe_->getOptions()); }

cache::Key PlanMaker::contestKey() const {
  return cache::tuningKey(fmt::format("network {} {}", hash_, digest(canonical(recipe_->getOptions()))),
                          forge_.target());
}

PlanMaker::Draft PlanMaker::lower(std::string_view network, bool otherLayouts) const {
  const std::string request = encode<wire::LowerRequest>([&](auto out) {
    out.setNetwork(dataOf(network));
    out.setDescription(*Decoded<wire::Description>(forge_.device().plugin->description));
    if (forge_.target().extensions.empty()) out.getDescription().setPairsBFloat(false);
    out.setRecipe(*recipe_);
    out.setOtherLayouts(otherLayouts);
    out.setImageWidth(forge_.device().imageWidth);
    out.setImageHeight(forge_.device().imageHeight);
  });
  Draft draft{std::make_shared<const Decoded<wire::Lowered>>(forge_.run(TaskKind::LOWER, request))};
  for (const auto kernel : (*draft.lowered)->getKernels()) {
    draft.orders.push_back({std::string(viewOf(kernel.getGraph())), vectorOf<int64_t>(kernel.getSizes()),
                            kernel.getLaunches(), kernel.getOperators(), kernel.getOutput(), kernel.getPrepares(),
                            encode<wire::MeasureRequest>([&](auto out) { out.setOperands(kernel.getOperands()); })});
  }
  return draft;
}

void PlanMaker::build(Draft& draft, const Progress& progress) {
  std::vector<cache::Key> keys;
  keys.reserve(draft.orders.size());
  for (const KernelOrder& order : draft.orders) keys.push_back(forge_.keyOf(order.graph, order.schedule));
  sharing_.fetchKernels(keys);
  draft.kernels.resize(draft.orders.size());
  std::mutex mutex;
  size_t done = 0;
  services_.workers.forEach(draft.orders.size(), [&](size_t i) {
    draft.kernels[i] = forge_.buildOrHeuristic(draft.orders[i].graph, draft.orders[i].schedule);
    const std::scoped_lock lock(mutex);
    progress(++done, draft.orders.size());
  });
  draft.executable = encode<wire::Executable>([&](auto out) {
    out.setPlan((*draft.lowered)->getPlan());
    out.setRuntime(forge_.device().runtime);
    out.setThreads(forge_.target().threads);
    auto symbols = out.initSymbols(draft.kernels.size());
    for (unsigned i = 0; i < symbols.size(); ++i) symbols.set(i, draft.kernels[i].symbol);
    out.setNotes(planNotes(draft.orders, draft.kernels));
    out.setImage(dataOf(forge_.link(draft.kernels)));
  });
}

// A kernel's trial cannot see what its layout or its division among threads costs the next kernel.
std::string PlanMaker::contest(std::string_view network, const Ambition& ambition, const Draft& tuned, Tuning& tuning) {
  std::vector<std::pair<std::string, Draft>> entrants{{"", tuned}, {kHeuristic, lower(network, false)}};
  if (!recipe_->getOptions().getKeepLayouts()) {
    Draft& other = entrants.emplace_back(kOtherLayouts, lower(network, true)).second;
    tune(forge_, cards_, sharing_, other.orders, {}, unseen);
  }
  for (auto& [name, draft] : entrants) build(draft, unseen);
  const Race race = [&](const std::vector<size_t>& chosen) {
    const std::string request = encode<wire::PlanRace>([&](auto out) {
      auto plans = out.initExecutables(chosen.size());
      for (unsigned i = 0; i < plans.size(); ++i) plans.set(i, dataOf(entrants[chosen[i]].second.executable));
      out.setSymbols((*tuned.lowered)->getSymbols());
      out.setSeconds(kContestSeconds);
      out.setDevice(cards_.index());
    });
    return forge_.time(TaskKind::RACE, request);
  };
  TuningRecord record{.effort = ambition.effort};
  try {
    // The heuristic schedules are the incumbent, so that tuning never makes a plan slower.
    std::swap(entrants[0], entrants[1]);
    const Verdict verdict = judge(entrants.size(), race);
    const bool tunedHolds = verdict.winner == 0 && verdict.seconds[1] <= verdict.seconds[0];
    record.winner = entrants[tunedHolds ? 1 : verdict.winner].first;
    for (size_t i = 0; i < entrants.size(); ++i) record.trials.push_back({entrants[i].first, verdict.seconds[i]});
    tuning.trials += entrants.size();
    tuning.disturbed = verdict.disturbed;
  } catch (const Error& error) {
    ticket_.check();
    spdlog::info("{} is not timed as a whole: {}", abbreviated(hash_), printable(error.what()));
  }
  if (tuning.disturbed) {
    ++tuning.unfinished;
    return "";
  }
  services_.store.put(contestKey(), textOf(toJson(record)), ticket_.user, {.replaces = true});
  return record.winner;
}

PlanMaker::Made PlanMaker::make(std::string_view network, const Ambition& ambition, cache::Details details,
                                const Listener& listener) {
  const auto start = Clock::now();
  Made made;
  Draft draft;
  if (!recipe_->getOptions().getAutotuning()) {
    draft = lower(network, false);
  } else {
    sharing_.fetchRecords({contestKey()});
    const std::optional<cache::Hit> stored = services_.store.get(contestKey(), ticket_.user);
    const TuningRecord known = (stored ? storedRecord(stored->value) : std::nullopt).value_or(TuningRecord());
    const bool contests = ambition.effort >= Effort::Deep && known.effort < ambition.effort;
    draft = lower(network, known.winner == kOtherLayouts && !contests);
    made.tuning = tune(forge_, cards_, sharing_, draft.orders, ambition, progressOf("tuning", listener));
    std::string choice = contests ? "" : known.winner;
    if (contests && made.tuning.unfinished == 0 && isMeasurable(forge_) && cards_.secure(ambition.card))
      choice = contest(network, ambition, draft, made.tuning);
    if (choice == kHeuristic) draft = lower(network, false);
    if (contests && choice == kOtherLayouts) {
      draft = lower(network, true);
      made.tuning.records = tune(forge_, cards_, sharing_, draft.orders, {}, unseen).records;
    }
    made.tuning.records.push_back(contestKey().id());
  }
  cards_.leave();
  made.untuned = cards_.obstacle();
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
    out.setSizes(recipe_->getSizes());
    out.setDimensions(recipe_->getDimensions());
    out.setUnfinished(made.tuning.unfinished > 0 && isMeasurable(forge_));
    out.setEffort(static_cast<uint8_t>(made.tuning.unfinished == 0 ? ambition.effort : Effort::None));
  });
  if (details.replaces) ticket_.check();
  made.kept = services_.store.put(key(), made.executable, ticket_.user, details);
  sharing_.publish({key(), made.executable, details});
  if (isUnfinished(details.recipe) && !forge_.device().remote) services_.backlog.add({ticket_.user, key().id()});
  services_.activity.update([&](Activity::Totals& totals) {
    totals.kernelsCompiled += made.kernelsCompiled;
    totals.tuningTrials += made.tuning.trials;
  });
  return made;
}

}  // namespace sol::daemon
