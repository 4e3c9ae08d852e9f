#include "daemon/compile/pipeline.h"

#include "daemon/compile/plan_maker.h"
#include "support/crypto/digest.h"

namespace sol::daemon {
namespace {

constexpr const char* kMadeElsewhere = "another machine compiled it";

struct Outcome {
  bool hit = true;
  bool kept = true;
  unsigned kernelsCompiled = 0;
  unsigned kernelHits = 0;
  unsigned tuningTrials = 0;
  double seconds = 0;  // The time that the plan took to make.
  std::string miss = "another request asked for it first";
  std::string untuned;
  std::string remoteWarning;
};

std::string summaryOf(const std::string& hash, wire::Checked::Reader network, const std::string& miss) {
  return encode<wire::DaemonMessage>([&](auto out) {
    auto summary = out.initCompiling();
    summary.setHash(hash);
    summary.setInputs(network.getInputs());
    summary.setOutputs(network.getOutputs());
    summary.setMiss(miss);
  });
}

// Serves one compile request. The daemon computes every key itself, from the bytes that it hands to the next worker.
class Job {
 public:
  Job(CompileServices& services, const RequestContext& context, wire::CompileRequest::Reader request)
      : services_(services),
        store_(services.store),
        context_(context),
        request_(request),
        name_(clipped(viewOf(request.getPolicy().getName()), 256)),
        plugins_(services.plugins.get()),
        parser_(plugins_->framework(viewOf(request.getFramework()))),
        requestKey_(cache::requestKey(viewOf(request.getModel()), parser_.build)) {
    planKey();  // Refuses bad options before any work is done.
    if (const auto known = store_.get(requestKey_, context.user)) hash_ = known->value;
  }

  std::optional<Reply> fromStore() {
    const auto executable = hash_.empty() ? std::nullopt : storedPlan();
    return executable ? std::optional(reply(*executable)) : std::nullopt;
  }

  Reply byCompiling(const Listener& listener) {
    const bool allowed = request_.getPolicy().getCompile();
    if (allowed && !hash_.empty()) {
      if (const auto executable = services_.singleFlight.follow(planKey().id(), context_, listener))
        return landed(*executable);
    }
    const Decoded<wire::Checked> network(parse());
    if (auto stored = fromStore()) return std::move(*stored);
    if (!allowed) return withoutCompiling(*network);
    FairQueue::Slot slot;
    const auto lead = [&](const Listener& followers) { return obtain(*network, slot, listener, followers); };
    return landed(services_.singleFlight.share(planKey().id(), context_, lead, &services_.plans, listener, &slot));
  }

 private:
  cache::Key planKey() const { return planKeyOf(*plugins_, context_.user, hash_, request_.getOptions()); }

  std::optional<std::string> storedPlan() {
    std::optional<cache::Hit> hit = store_.get(planKey(), context_.user, {name_, outcome_.miss});
    if (!hit) return std::nullopt;
    outcome_.seconds = hit->seconds;
    outcome_.miss = std::move(hit->label.miss);
    if (!isUnfinished(hit->recipe)) return std::move(hit->value);
    if (!request_.getOptions().hasRemote())
      services_.backlog.add({context_.user, hit->id, request_.getPolicy().getGpu()});
    const auto policy = request_.getPolicy();
    const bool hasFirstBudget = policy.getBudgetSeconds() > 0 && Decoded<wire::Recipe>(hit->recipe)->getDeferred();
    improves_ = outcome_.hit && (policy.getTuneMore() || hasFirstBudget) && policy.getCompile();
    return improves_ ? std::nullopt : std::optional(std::move(hit->value));
  }

  // Parses the model. A second worker verifies and reserializes the IR before any compiler sees it. Returns a Checked.
  std::string parse() {
    Workers& workers = services_.workers;
    const auto lead = [&](const Listener&) {
      const std::string graph =
          workers.runInSlot(context_, TaskKind::PARSE, parser_.file.get(), viewOf(request_.getModel()));
      const std::string request = encode<wire::CheckRequest>([&](auto out) {
        out.setGraph(dataOf(graph));
        out.setMaxNodes(services_.config.limits.nodes);
      });
      return workers.runInSlot(context_, TaskKind::CHECK, nullptr, request);
    };
    std::string checked =
        services_.singleFlight.share(requestKey_.id(), context_, lead, &workers.queueFor(TaskKind::PARSE));
    const Decoded<wire::Checked> message(checked);
    hash_ = digest(viewOf(message->getNetwork()));
    const auto keep = [&](const cache::Key& key, std::string_view value) {
      if (!store_.get(key, context_.user)) store_.put(key, value, context_.user);
    };
    keep(cache::networkKey(hash_), viewOf(message->getNetwork()));
    keep(requestKey_, hash_);
    return checked;
  }

  PlanMaker makerFor(const Listener& client) const {
    const std::string recipe = encode<wire::Recipe>([&](auto out) {
      out.setOptions(request_.getOptions());

      out.setDimensions(request_.getPolicy().getDimensions());
    });
    return {services_, *plugins_, context_, hash_, recipe, client};
  }

  // The executable: from the store, from another machine, or else by compiling.
  std::string obtain(wire::Checked::Reader network, FairQueue::Slot& slot, const Listener& client,
                     const Listener& followers) {
    if (auto stored = storedPlan()) return std::move(*stored);
    const Listener everybody = [&](const std::string& message) {
      client(message);
      followers(message);
    };
    PlanMaker maker = makerFor(client);
    Sharing::Wish wish{{name_, kMadeElsewhere}, improves_};
    if (improves_) wish.seconds = request_.getPolicy().getBudgetSeconds();
    wish.waiting = [&] {
      slot = nullptr;
      everybody(summaryOf(hash_, network, ""));
      everybody(progressMessage("waiting for another machine", 0, 1));
    };
    auto [theirs, taken, cleared] = maker.sharing().awaitPlan(wish);
    if (auto shared = adopt(std::move(theirs))) return std::move(*shared);
    if (improves_ && taken) {
      if (auto stored = store_.get(planKey(), context_.user)) return std::move(stored->value);
    }
    if (!slot) slot = services_.plans.take(context_);
    const std::string miss = improves_ ? outcome_.miss
                             : cleared ? "the cluster's plan is from before the cache was cleared"
                                       : explainMiss(services_, context_, planKey(), name_, network);
    client(summaryOf(hash_, network, miss));
    followers(summaryOf(hash_, network, ""));
    return compile(maker, network, miss, everybody);
  }

  // Takes the executable from a plan of the remote tier. The local store may have had no room for it.
  std::optional<std::string> adopt(std::optional<cache::ExportedEntry> plan) {
    if (!plan) return std::nullopt;
    outcome_.seconds = plan->details.seconds;
    outcome_.miss = kMadeElsewhere;
    return std::move(plan->value);
  }

  Reply withoutCompiling(wire::Checked::Reader network) {
    const auto lead = [&](const Listener&) {
      if (auto stored = storedPlan()) return std::move(*stored);
      PlanMaker maker = makerFor({});
      auto shared = adopt(maker.sharing().fetchPlan({name_, kMadeElsewhere}));
      outcome_.remoteWarning = maker.sharing().warning();
      return std::move(shared).value_or("");
    };
    const std::string executable = services_.singleFlight.share("fetching " + planKey().id(), context_, lead);
    if (!executable.empty()) return landed(executable);
    fail(SOL_UNAVAILABLE, "network {} is not in the cache, and compiling is turned off; {}", abbreviated(hash_),
         outcome_.remoteWarning.empty() ? explainMiss(services_, context_, planKey(), name_, network)
                                        : outcome_.remoteWarning);
  }

  std::string compile(PlanMaker& maker, wire::Checked::Reader network, const std::string& miss,
                      const Listener& listener) {
    const auto policy = request_.getPolicy();
    const TuningBudget budget{Effort::Likely, std::min(policy.getBudgetSeconds(), context_.limitSeconds / 2),
                              policy.getTuneMore(), true, policy.getGpu()};
    const cache::Details details{
        .label = {name_, miss}, .sketch = network.getSketch(), .seconds = outcome_.seconds, .replaces = improves_};
    PlanMaker::Made made = maker.make(viewOf(network.getNetwork()), budget, details, listener);
    outcome_ = {false,        made.kept, made.kernelsCompiled, made.kernelHits,          made.tuning.trials,
                made.seconds, miss,      made.untuned,         maker.sharing().warning()};
    spdlog::info("compiled {} in {}: {} kernels, {} from the store{}", abbreviated(hash_),
                 secondsText(outcome_.seconds), outcome_.kernelsCompiled, outcome_.kernelHits,
                 outcome_.kept ? "" : "; the store could not keep it");
    return std::move(made.executable);
  }

  // Replies after a single-flight. A follower reads the stored plan, which makes its user an owner too.
  Reply landed(std::string_view executable) {
    if (outcome_.hit) storedPlan();
    return reply(executable);
  }

  Reply reply(std::string_view executable) const {
    services_.activity.update([&](Activity::Totals& totals) {
      if (outcome_.hit) {
        ++totals.hits;
        totals.secondsSaved += outcome_.seconds;
      } else {
        ++totals.compiles;
        totals.secondsCompiling += outcome_.seconds;
      }
    });
    std::string message = encode<wire::DaemonMessage>([&](auto out) {
      auto compiled = out.initCompiled();
      compiled.setHash(hash_);
      compiled.setHit(outcome_.hit);
      compiled.setKernelsCompiled(outcome_.kernelsCompiled);
      compiled.setKernelHits(outcome_.kernelHits);
      compiled.setTuningTrials(outcome_.tuningTrials);
      compiled.setMiss(outcome_.miss);
      if (!outcome_.remoteWarning.empty()) compiled.setWarning(outcome_.remoteWarning);
      if (!outcome_.untuned.empty())
        compiled.setWarning(fmt::format("the plan is untuned, because {}; its tuning is queued", outcome_.untuned));
      if (outcome_.kept) return;
      compiled.setWarning(fmt::format(
          "the cache cannot keep a plan of {}, which is past store.user_share or store.max_size, or its disk is full",
          bytesText(executable.size())));
    });
    return {std::move(message), sealedFile(executable)};
  }

  CompileServices& services_;
  cache::Store& store_;
  const RequestContext& context_;
  wire::CompileRequest::Reader request_;
  std::string name_;
  const std::shared_ptr<const Plugins> plugins_;
  const Plugin& parser_;
  cache::Key requestKey_;
  std::string hash_;  // The network's, once it is known.
  Outcome outcome_;
  bool improves_ = false;  // Whether the store has the plan, and the request wants it tuned further.
};

}  // namespace

std::optional<Reply> answerFromStore(CompileServices& services, const RequestContext& context,
                                     wire::CompileRequest::Reader request) {
  return Job(services, context, request).fromStore();
}

Reply answerByCompiling(CompileServices& services, const RequestContext& context, wire::CompileRequest::Reader request,
                        const Listener& listener) {
  const auto listed = services.activity.begin({context.user, clipped(viewOf(request.getPolicy().getName()), 256)});
  const Listener watched = [&](const std::string& bytes) {
    const Decoded<wire::DaemonMessage> message(bytes);
    if (message->isTrial()) return listener(bytes);
    services.activity.update([&](Activity::Totals&) {
      if (message->isCompiling()) listed->hash = message->getCompiling().getHash();
      const auto progress = message->isProgress() ? message->getProgress() : wire::Progress::Reader();
      listed->stage = message->isProgress() ? progress.getStage().cStr() : "lowering";
      listed->done = progress.getDone();
      listed->total = progress.getTotal();
    });
    listener(bytes);
  };
  return Job(services, context, request).byCompiling(watched);
}

}  // namespace sol::daemon
