#include "daemon/compile/stored_plans.h"

#include "daemon/messages/json.h"
#include "sdk/wire.h"
#include "support/crypto/digest.h"
#include "support/text/text.h"

namespace sol::daemon {

std::vector<cache::Entry> plansOf(const cache::Store& store, cache::Scope scope, std::string_view prefix) {
  std::vector<cache::Entry> plans;
  bool several = false;
  store.usageIndex().forEach(cache::Kind::Plan, scope, [&](const cache::Entry& plan) {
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

bool isUnfinished(std::string_view recipe) {
  try {
    return !recipe.empty() && Decoded<wire::Recipe>(recipe)->getUnfinished();
  } catch (...) {  // An imported recipe may be malformed.
    return false;
  }
}

}  // namespace sol::daemon
