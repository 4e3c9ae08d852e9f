#include "daemon/reports/explanations.h"

#include "daemon/compile/stored_plans.h"
#include "daemon/messages/json.h"
#include "sdk/schemas/plan.capnp.h"
#include "sdk/wire.h"
#include "support/crypto/digest.h"

namespace sol::daemon {

std::string explainNetwork(const cache::Store& store, cache::Scope scope, std::string_view prefix) {
  Json list = Json::array();
  for (const cache::Entry& plan : plansOf(store, scope, prefix)) {
    const auto record = store.read(plan.id, scope);
    const std::string notes = record ? Decoded<wire::Executable>(record->value)->getNotes().cStr() : "";
    list.push_back(headingOf(plan, scope));
    if (!notes.empty()) list.back().update(Json::parse(notes));
    if (const std::string& miss = plan.owner(scope)->label.miss; !miss.empty()) list.back()["miss"] = miss;
  }
  return textOf(list);
}

std::string showNetwork(CompileServices& services, const RequestContext& context, cache::Scope scope,
                        std::string_view prefix) {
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
                  {"used", dateOf(plan.owner(scope)->used)},
                  {"miss", plan.owner(scope)->label.miss}});
  }
  const std::string hash = plans.front().field("network");
  const auto network = services.store.read(cache::networkKey(hash).id(), scope);
  const Json graph = network ? Json(services.workers.run(context, TaskKind::PRINT, nullptr, network->value)) : Json();
  return textOf({{"hash", hash}, {"plans", list}, {"graph", graph}});
}

std::string kernelSource(CompileServices& services, cache::Scope scope, std::string_view symbol) {
  const bool plausible =
      symbol.starts_with(static_cast<char>(cache::Kind::Kernel)) && symbol.size() == 1 + kDigestDigits;
  if (const auto stored = plausible ? services.store.read(symbol, scope) : std::nullopt)
    return Decoded<wire::KernelObject>(stored->value)->getSource();
  const auto shared = plausible && services.remote.enabled()
                          ? fetchKernelOfPlan(services.store, services.remote, scope, std::string(symbol))
                          : std::nullopt;
  if (!shared) fail(SOL_INVALID, "the kernel's source is no longer in the cache");
  return Decoded<wire::KernelObject>(shared->value)->getSource();
}

}  // namespace sol::daemon
