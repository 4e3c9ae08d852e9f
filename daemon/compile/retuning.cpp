#include "daemon/compile/retuning.h"

#include <cmath>
#include <utility>

#include "support/crypto/digest.h"
#include "support/os/cores.h"
#include "support/text/text.h"

namespace sol::daemon {
namespace {

// The load, in cores, up to which the machine counts as idle.
constexpr double kIdleLoad = 0.3;
constexpr int kMostSetbacks = 10;

bool isForSameDevice(wire::CompileOptions::Reader plan, wire::TuningRequest::Reader request) {
  if (!plan.hasRemote() || !request.hasRemote()) return plan.hasRemote() == request.hasRemote();
  return plan.getDevice() == request.getDevice() && plan.getRemote().getModel() == request.getRemote().getModel();
}

// Nothing for a plan that is gone, has tuning turned off, or is another build's or another remote device's.
std::optional<PlanMaker::Made> retune(CompileServices& services, const RequestContext& context,
                                      const cache::Entry& plan, const TuningBudget& budget, const char* stage,
                                      const Listener& listener, wire::TuningRequest::Reader request = {}) {
  const std::string hash = plan.field("network");
  const cache::Owner* owner = plan.owner(context.user);
  const auto record = services.store.read(plan.id, context.user);
  const auto network = services.store.read(cache::networkKey(hash).id(), context.user);
  if (owner == nullptr || !record || !network || record->recipe.empty() || plan.field("autotuning") != "on")
    return std::nullopt;
  if (!isForSameDevice(Decoded<wire::Recipe>(record->recipe)->getOptions(), request)) return std::nullopt;
  const auto plugins = services.plugins.get();
  PlanMaker maker(services, *plugins, context, hash, record->recipe, listener);
  if (!plan.id.starts_with(maker.key().id())) return std::nullopt;
  const auto listed = services.activity.begin({context.user, owner->label.name, hash, stage});
  // Of a cluster's idle machines, one tunes, and the others take its plan.
  if (budget.effort == Effort::Likely && maker.sharing().awaitPlan({owner->label, true}).plan) return PlanMaker::Made();
  return maker.make(network->value, budget,
                    {.label = owner->label, .sketch = plan.sketch, .seconds = plan.seconds, .replaces = true},
                    listener);
}

}  // namespace

std::string tuneNetwork(CompileServices& services, const RequestContext& context, wire::TuningRequest::Reader request,
                        const Listener& listener) {
  if (!(request.getSeconds() >= 0)) fail(SOL_INVALID, "tuning cannot take {} s", request.getSeconds());
  const std::vector<cache::Entry> plans = plansOf(services.store, context.user, viewOf(request.getNetwork()));
  const FairQueue::Slot slot = services.plans.take(context);
  Json list = Json::array();
  for (const cache::Entry& plan : plans) {
    const double seconds = std::min(request.getSeconds(), context.limitSeconds / 2) - secondsSince(context.start);
    const TuningBudget budget{request.getExhaustive() ? Effort::Exhaustive : Effort::Deep, seconds, true};
    const std::optional<PlanMaker::Made> made = retune(services, context, plan, budget, "tuning", listener, request);
    if (!made) continue;
    const Tuning& tuning = made->tuning;
    list.push_back(headingOf(plan, context.user));
    list.back().update({{"problems", tuning.problems},
                        {"unfinished", tuning.unfinished},
                        {"trials", tuning.trials},
                        {"busy", tuning.disturbed}});
  }
  if (list.empty()) {
    fail(SOL_INVALID,
         "network {} has no plan to tune: run it with this release and with sol.config[\"autotuning\"] on, "
         "or name its remote device with --via",
         abbreviated(plans.front().field("network")));
  }
  return textOf(list);
}

void IdleTuning::tick(bool busy) {
  if (working_ || services_.backlog.empty() || services_.config.idleTuningSeconds == 0) return;
  const double before = std::exchange(busySeconds_, machineBusySeconds());
  quietTicks_ = busy || busySeconds_ - before > kIdleLoad ? 0 : quietTicks_ + 1;
  if (quietTicks_ < std::ldexp(services_.config.idleTuningSeconds, setbacks_)) return;
  const std::optional<TuningBacklog::Item> item = services_.backlog.take();
  if (!item) return;
  quietTicks_ = 0;
  working_ = true;
  thread_ = std::jthread([this, item = *item](const std::stop_token& stop) {
    work(stop, item);
    working_ = false;
  });
  thread_.detach();  // It can still be asked to stop, and the process ends without waiting for it.
}

void IdleTuning::yield() {
  quietTicks_ = 0;
  thread_.request_stop();
}

void IdleTuning::work(const std::stop_token& stop, const TuningBacklog::Item& item) {
  const RequestContext context{item.user, stop, services_.config.limits.compileSeconds};
  try {
    const std::optional<cache::Entry> plan = services_.store.usageIndex().find(item.plan);
    const TuningBudget budget{Effort::Likely, context.limitSeconds / 2, true, false, item.gpu};
    const auto made =
        plan ? retune(services_, context, *plan, budget, "tuning while idle", [](const std::string&) {}) : std::nullopt;
    if (!made) return;
    spdlog::info("tuned {} while idle: {} trials", abbreviated(item.plan.substr(1)), made->tuning.trials);
    setbacks_ = made->tuning.unfinished == 0 ? 0 : std::min(setbacks_ + 1, kMostSetbacks);
  } catch (...) {
    if (stop.stop_requested()) return services_.backlog.add(item);
    spdlog::warn("tuning while idle failed: {}", printable(currentError().what()));
  }
}

}  // namespace sol::daemon
