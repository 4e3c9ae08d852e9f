#include "daemon/compile/stored_plans.h"
#include "sdk/wire.h"
#include "support/crypto/digest.h"

namespace sol::daemon {
namespace {

constexpr int kWordsOfTensors = 6;  // A sketch has two each for the inputs, the parameters and the outputs.
constexpr double kNearNodes = 4;
constexpr double kNearShare = 0.2;

std::vector<std::string> changedFields(const cache::Entry& before, const cache::Key& after) {
  std::vector<std::string> changes;
  for (const auto& [label, value] : after.fields()) {
    const std::string old = before.field(label);
    if (old == value || old.empty() || label == "network" || label == "options") continue;
    changes.push_back(label == "compiler"
                          ? fmt::format("the compiler's build: {} → {}", abbreviated(old), abbreviated(value))
                          : fmt::format("{}: {} → {}", label, old, value));
  }
  return changes;
}

// A sketch is a count and then words of one length, so the words are compared from the end.
int sharedWords(std::string_view a, std::string_view b) {
  int shared = 0;
  for (size_t at = a.rfind(' '); at != std::string_view::npos && b.size() >= a.size() - at; at = a.rfind(' ')) {
    shared += b.ends_with(a.substr(at)) ? 1 : 0;
    b.remove_suffix(a.size() - at);
    a = a.substr(0, at);
  }
  return shared;
}

double nodesIn(const std::string& sketch) { return static_cast<double>(std::strtol(sketch.c_str(), nullptr, 10)); }

// The first word after the count stands for the operators.
std::string_view operatorsIn(std::string_view sketch) {
  sketch.remove_prefix(std::min(sketch.size(), sketch.find(' ')));
  return sketch.substr(0, sketch.find(' ', 1));
}

// Whether a comparison of the two networks would tell the user anything. They have the same operators, or the same
// tensors, or one name, nearly one size and some of their tensors.
bool areNear(const std::string& a, const std::string& b, bool haveOneName) {
  const bool haveOneSize = std::abs(nodesIn(a) - nodesIn(b)) <= kNearNodes + kNearShare * nodesIn(b);
  const int shared = sharedWords(a, b);
  return operatorsIn(a) == operatorsIn(b) || shared >= kWordsOfTensors || (haveOneName && haveOneSize && shared >= 2);
}

std::optional<cache::Entry> nearestPlan(const cache::UsageIndex& usageIndex, cache::User user, const cache::Key& key,
                                        std::string_view name, const std::string& sketch) {
  const std::string hash = cache::valueOf(key.fields(), "network");
  const auto likeness = [&](const cache::Entry& plan) {
    const cache::Owner& owner = *plan.owner(user);
    return std::tuple(
        plan.field("network") == hash, sharedWords(plan.sketch, sketch) + (owner.label.name == name ? 3 : 0),
        -std::abs(nodesIn(plan.sketch) - nodesIn(sketch)), -std::ssize(changedFields(plan, key)), owner.used);
  };
  std::optional<cache::Entry> nearest;
  decltype(likeness(*nearest)) best;
  usageIndex.forEach(cache::Kind::Plan, user, [&](const cache::Entry& plan) {
    if (plan.field("network") != hash && !areNear(plan.sketch, sketch, plan.owner(user)->label.name == name))
      return true;
    if (const auto score = likeness(plan); !nearest || score > best) std::tie(nearest, best) = std::tie(plan, score);
    return true;
  });
  return nearest;
}

std::string compareNetworks(BuildServices& services, const RequestContext& context, const std::string& hash,
                            wire::Checked::Reader network) {
  const auto before = services.store.read(cache::networkKey(hash).id(), context.user);
  try {
    if (!before) return "its operators or sizes";
    return services.workers.run(context, TaskKind::COMPARE, nullptr, encode<wire::CompareRequest>([&](auto out) {
                                  out.setBefore(dataOf(before->value));
                                  out.setAfter(network.getNetwork());
                                }));
  } catch (const Error&) {  // The stored network may be from another release.
    context.check();
    return "its operators or sizes";
  }
}

}  // namespace

std::string explainMiss(BuildServices& services, const RequestContext& context, const cache::Key& key,
                        std::string_view name, wire::Checked::Reader network) {
  const cache::UsageIndex& usageIndex = services.store.usageIndex();
  const std::optional<cache::Entry> nearest = nearestPlan(usageIndex, context.user, key, name, network.getSketch());
  if (!nearest) return "the cache has no plan of this user's that is like it";
  if (nearest->id.starts_with(key.id())) return "its entry in the cache was damaged";
  const std::string hash = nearest->field("network");
  std::vector<std::string> changes = changedFields(*nearest, key);
  if (hash != cache::valueOf(key.fields(), "network")) {
    changes.insert(changes.begin(), compareNetworks(services, context, hash, network));
  }
  if (changes.empty()) changes.emplace_back("its compile options");
  return fmt::format("it differs from the nearest entry, {} ({}): {}", nearest->owner(context.user)->label.name,
                     abbreviated(hash), fmt::join(changes, "; "));
}

}  // namespace sol::daemon
