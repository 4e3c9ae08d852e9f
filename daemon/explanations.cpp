#include "daemon/explanations.h"

#include "daemon/json.h"
#include "daemon/sharing.h"
#include "sdk/digest.h"
#include "sdk/text.h"
#include "sdk/wire.h"

namespace sol::daemon {

std::vector<cache::Entry> plansOf(const cache::Store& store, cache::Scope scope, std::string_view prefix) {
  std::vector<cache::Entry> plans;
  bool several = false;
  store.ledger().forEach(cache::Kind::Plan, scope, [&](const cache::Entry& plan) {
    if (plan.field("network").starts_with(prefix)) plans.push_back(plan);
    several = !plans.empty() && plans.front().field("network") != plans.back().field("network");
    return !several;
  });
  if (plans.empty() || several) {
    fail(SOL_INVALID, "{} networks in the cache have a hash that starts with {}; `solctl cache list` shows them",
         several ? "several" : "no", textOf(clipped(prefix, kDigestDigits)));
  }
  return plans;
}

std::string planNotes(const std::vector<KernelOrder>& orders, const std::vector<BuiltKernel>& kernels) {
  // Each user is told their own miss. This one is for clients before revision 1.
  Json notes{{"miss", "the cache did not have it"}, {"kernels", Json::array()}};
  for (size_t i = 0; i < orders.size(); ++i) {
    notes["kernels"].push_back({{"symbol", kernels[i].symbol},
                                {"operators", orders[i].operators},
                                {"output", orders[i].output},
                                {"launches", orders[i].launches},
                                {"schedule", kernels[i].schedule.empty() ? "heuristic" : kernels[i].schedule}});
  }
  return textOf(notes);
}

std::string explainNetwork(const cache::Store& store, cache::Scope scope, std::string_view prefix) {
  Json list = Json::array();
  for (const cache::Entry& plan : plansOf(store, scope, prefix)) {
    const auto record = store.read(plan.id, scope);
    const std::string notes = record ? Decoded<wire::Executable>(record->value)->getNotes().cStr() : "";
    list.push_back(headingOf(plan, scope));
    if (!notes.empty()) list.back().update(Json::parse(notes));
    if (const std::string& miss = plan.holder(scope)->label.miss; !miss.empty()) list.back()["miss"] = miss;
  }
  return textOf(list);
}

std::string showNetwork(Services& services, const Ticket& ticket, cache::Scope scope, std::string_view prefix) {
  const std::vector<cache::Entry> plans = plansOf(services.store, scope, prefix);
  Json list = Json::array();
  for (const cache::Entry& plan : plans) {
    Json& shown = list.emplace_back(headingOf(plan, scope));
    for (const auto& [label, value] : plan.fields) {
      if (label != "network" && !shown.contains(label)) shown[label] = value;
    }
    shown.update({{"bytes", plan.bytes},
                  {"compile_seconds", plan.seconds},
                  {"made", dateOf(plan.made)},
                  {"used", dateOf(plan.holder(scope)->used)},
                  {"miss", plan.holder(scope)->label.miss}});
  }
  const std::string hash = plans.front().field("network");
  const auto network = services.store.read(cache::networkKey(hash).id(), scope);
  const Json graph = network ? Json(services.workers.run(ticket, TaskKind::PRINT, nullptr, network->value)) : Json();
  return textOf({{"hash", hash}, {"plans", list}, {"graph", graph}});
}

std::string kernelSource(Services& services, cache::Scope scope, std::string_view symbol) {
  const bool plausible =
      symbol.starts_with(static_cast<char>(cache::Kind::Kernel)) && symbol.size() == 1 + kDigestDigits;
  if (const auto stored = plausible ? services.store.read(symbol, scope) : std::nullopt)
    return Decoded<wire::KernelObject>(stored->value)->getSource();
  const auto shared =
      plausible && services.remote.enabled() ? fetchKernelOfPlan(services, scope, std::string(symbol)) : std::nullopt;
  if (!shared) fail(SOL_INVALID, "the kernel's source is no longer in the cache");
  return Decoded<wire::KernelObject>(shared->value)->getSource();
}

}  // namespace sol::daemon
