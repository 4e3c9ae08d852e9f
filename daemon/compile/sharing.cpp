#include "daemon/compile/sharing.h"

#include <cmath>
#include <random>
#include <utility>

#include "daemon/compile/stored_plans.h"
#include "daemon/tuning/tuning_record.h"
#include "sdk/wire.h"

namespace sol::daemon {
namespace {

// A waiter polls again after a twentieth of the time that it has waited, within these bounds.
constexpr double kShortestPause = 0.1;
constexpr double kLongestPause = 1;

void pause(double waited) {
  thread_local std::minstd_rand random(std::random_device{}());
  const double spread = std::uniform_real_distribution(0.5, 1.5)(random);  // Jitter, so that waiters spread out.
  std::this_thread::sleep_for(
      std::chrono::duration<double>(spread * std::clamp(waited / 20, kShortestPause, kLongestPause)));
}

}  // namespace

Sharing::Sharing(cache::Store& store, cache::RemoteTier& tier, const RequestContext& context, const cache::Key& plan,
                 const Device& device, bool tuned)
    : store_(store),
      tier_(tier),
      context_(context),
      enabled_(tier_.enabled() && !device.remote),
      slot_{plan.id(), tuned ? device.target.model : ""},
      lease_(tier_, slot_) {}

// A provisional record is worth nothing to another machine.
Sharing::Worth Sharing::worthOf(std::string_view record) {
  const std::optional<TuningRecord> known = storedRecord(record);
  return !known || known->provisional ? Worth() : Worth(1 + static_cast<int>(known->effort), known->trials.size());
}

bool Sharing::isCleared(const cache::ExportedEntry& exported) const {
  return exported.made < store_.horizon(context_.user);
}

std::optional<cache::ExportedEntry> Sharing::theirPlan() {
  return enabled_ ? std::move(tier_.fetch({slot_}, trouble_).front()) : std::nullopt;
}

void Sharing::keep(cache::ExportedEntry& plan, const cache::Label& label, bool replaces) {
  plan.details.label = label;
  plan.details.replaces = replaces;
  store_.put(plan.key, plan.value, context_.user, plan.details);
}

std::optional<cache::ExportedEntry> Sharing::fetchPlan(const cache::Label& label) {
  std::optional<cache::ExportedEntry> plan = theirPlan();
  if (plan) keep(*plan, label, false);
  return plan;
}

Sharing::Awaited Sharing::look(const Wish& wish) {
  std::optional<cache::ExportedEntry> plan = theirPlan();
  if (plan && isCleared(*plan)) return {.cleared = true};
  if (!plan || (wish.finished && isUnfinished(plan->details.recipe))) return {};
  keep(*plan, wish.label, wish.finished);
  return {std::move(plan)};
}

Sharing::Awaited Sharing::awaitPlan(const Wish& wish) {
  const auto start = Clock::now();
  const double patience =
      std::min({tier_.settings().longestWaitSeconds, context_.limitSeconds / 4, wish.seconds.value_or(HUGE_VAL)});
  for (bool told = !wish.waiting; enabled_;) {
    if (Awaited seen = look(wish); seen.plan || seen.cleared) return seen;
    const bool refused = !trouble_.empty();
    const std::optional<std::string> owner = lease_.claim(trouble_);
    // The plan may have come between the two looks.
    if (!owner) return refused ? Awaited() : look(wish);
    if (!std::exchange(told, true)) wish.waiting();
    do {
      const bool late = secondsSince(start) >= patience;
      if (late && !wish.seconds)
        trouble_ =
            "another machine has been compiling for longer than remote.longest_wait, or a quarter of "
            "limits.compile_time";
      if (late) return {.taken = true};
      pause(secondsSince(start));
      context_.check();
    } while (lease_.isWith(*owner, trouble_));
  }
  return {};
}

void Sharing::fetchKernels(const std::vector<cache::Key>& keys) {
  if (!enabled_) return;
  std::set<std::string> lacking;
  for (const cache::Key& key : keys) {
    if (!store_.get(key, context_.user)) lacking.insert(key.id());
  }
  std::vector<cache::Slot> slots;
  std::ranges::transform(lacking, std::back_inserter(slots), [](const std::string& id) { return cache::Slot{id}; });
  for (const std::optional<cache::ExportedEntry>& kernel : tier_.fetch(slots, trouble_)) {
    if (!kernel) continue;
    theirs_[kernel->key.id()] = {};
    if (!isCleared(*kernel)) store_.put(kernel->key, kernel->value, context_.user);
  }
}

void Sharing::fetchRecords(const std::vector<cache::Key>& keys) {
  if (!enabled_) return;
  std::vector<cache::Slot> slots;
  std::ranges::transform(keys, std::back_inserter(slots), [](const cache::Key& key) { return cache::Slot{key.id()}; });
  for (const std::optional<cache::ExportedEntry>& record : tier_.fetch(slots, trouble_)) {
    if (!record) continue;
    const Worth worth = theirs_[record->key.id()] = worthOf(record->value);
    const std::optional<cache::Hit> ours = store_.get(record->key, context_.user);
    if (!isCleared(*record) && worth > (ours ? worthOf(ours->value) : Worth()))
      store_.put(record->key, record->value, context_.user, {.replaces = true});
  }
}

// The remote plan may be better tuned than one that was made after a clear, or from partly evicted records.
bool Sharing::improvesOnTheirs(const cache::ExportedEntry& plan) {
  if (!plan.details.replaces && store_.horizon(context_.user) == 0) return true;
  const std::optional<cache::ExportedEntry> theirs = theirPlan();
  const auto effortOf = [](const cache::ExportedEntry& of) {
    return of.details.recipe.empty() ? 0 : Decoded<wire::Recipe>(of.details.recipe)->getEffort();
  };
  return !theirs || effortOf(plan) > effortOf(*theirs);
}

void Sharing::publish(cache::ExportedEntry plan) {
  if (!enabled_ || !tier_.writes()) return;
  std::vector<cache::ExportedEntry> exports;
  for (const std::string& id : std::set(plan.details.parts.begin(), plan.details.parts.end())) {
    const auto kind = static_cast<cache::Kind>(id.front());
    if (kind != cache::Kind::Tuning && (kind != cache::Kind::Kernel || theirs_.contains(id))) continue;
    std::optional<cache::ExportedEntry> part = exportedEntryOf(store_, id, context_.user);
    if (part && (kind == cache::Kind::Kernel || worthOf(part->value) > theirs_[id]))
      exports.push_back(std::move(*part));
  }
  plan.details.label = {};  // A user's name for it stays on this machine.
  plan.made = cache::timestamp();
  plan.tunedOn = slot_.tunedOn;
  // The plan goes first, because others are waiting for it. On a slow link only the kernels are lost.
  if (improvesOnTheirs(plan) && !tier_.publish({std::move(plan)}, trouble_, lease_.held())) return;
  std::ranges::stable_partition(exports, [](const auto& each) { return each.key.kind() == cache::Kind::Tuning; });
  tier_.publish(exports, trouble_, false);
}

std::string Sharing::warning() const { return trouble_.empty() ? "" : remoteWarning(tier_.settings(), trouble_); }

std::optional<cache::ExportedEntry> fetchKernelOfPlan(cache::Store& store, cache::RemoteTier& tier, cache::Scope scope,
                                                      const std::string& id) {
  bool owned = false;
  store.usageIndex().forEach(cache::Kind::Plan, scope, [&](const cache::Entry& plan) {
    const std::optional<cache::Record> record = store.read(plan.id, scope);
    owned = record && std::ranges::count(record->parts, id) > 0;
    return !owned;
  });
  std::string ignored;
  return owned ? std::move(tier.fetch({{id}}, ignored).front()) : std::nullopt;
}

}  // namespace sol::daemon
