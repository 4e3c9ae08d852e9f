#include "daemon/explanations.h"

#include <nlohmann/json.hpp>

#include "ir/serialize.h"
#include "sdk/digest.h"
#include "sdk/wire.h"

namespace sol::daemon {
namespace {

using Json = nlohmann::ordered_json;

std::string textOf(const Json& json) { return json.dump(-1, ' ', false, Json::error_handler_t::replace); }

std::vector<std::string> operatorsOf(const ir::Graph& kernel) {
  std::vector<std::string> names;
  for (ir::NodeId id = 0; id < kernel.size(); ++id) {
    const ir::Family family = kernel[id].family();
    if (family != ir::Family::Leaf && family != ir::Family::View) names.emplace_back(infoOf(kernel[id].op).name);
  }
  return names.empty() ? std::vector<std::string>{"copy"} : names;
}

}  // namespace

std::string explainMiss(cache::Store& store, const cache::Key& key, std::string_view name,
                        wire::CompileOptions::Reader options) {
  std::map<std::string, std::string> now(key.fields().begin(), key.fields().end());
  now.erase("options");
  now["autotuning"] = options.getAutotuning() ? "on" : "off";
  now["determinism"] = std::to_string(options.getDeterminism());
  const cache::Key byHash = cache::historyKey("network " + now["network"]);
  const cache::Key byName = cache::historyKey(fmt::format("name {}", name));
  const auto sameNetwork = store.get(byHash);
  const auto sameName = store.get(byName);
  for (const cache::Key& subject : {byHash, byName}) store.put(subject, textOf(now));

  if (!sameNetwork && !sameName) return "the cache had never seen this network";
  const Json before = Json::parse(sameNetwork.value_or(sameName.value_or("")));
  if (!sameNetwork) {
    return fmt::format("its operators or sizes differ from those of {}, the last network of this name",
                       abbreviated(before.value("network", "")));
  }
  std::vector<std::string> changes;
  for (const auto& [label, value] : now) {
    const std::string old = before.value(label, "");
    if (old != value) changes.push_back(fmt::format("{} was {:.16} and is {:.16}", label, old, value));
  }
  if (changes.empty()) return "its earlier compile did not finish, or the plan was lost";
  return fmt::format("since its last compile, {}", fmt::join(changes, "; "));
}

std::string planNotes(const std::string& miss, const std::vector<KernelOrder>& orders,
                      const std::vector<BuiltKernel>& kernels) {
  Json notes{{"miss", miss}, {"kernels", Json::array()}};
  for (size_t i = 0; i < orders.size(); ++i) {
    const ir::Graph kernel = ir::fromBytes(orders[i].graph);
    notes["kernels"].push_back({{"symbol", kernels[i].symbol},
                                {"operators", fmt::format("{}", fmt::join(operatorsOf(kernel), " "))},
                                {"output", kernel[kernel.outputs().front().node].type.text()},
                                {"launches", orders[i].launches},
                                {"schedule", orders[i].schedule.empty() ? "heuristic" : orders[i].schedule}});
  }
  return textOf(notes);
}

std::string explainNetwork(const cache::Store& store, std::string_view prefix) {
  Json plans = Json::array();
  std::set<std::string> networks;
  store.forEach(cache::Kind::Plan, [&](const cache::Entry& entry) {
    std::map<std::string, std::string> fields(entry.fields.begin(), entry.fields.end());
    const auto stored = fields["network"].starts_with(prefix) ? store.get(entry.kind, entry.hash) : std::nullopt;
    if (!stored) return;
    networks.insert(fields["network"]);
    plans.push_back({{"hash", fields["network"]},
                     {"name", fields["name"]},
                     {"target", fields["target"]},
                     {"threads", std::stoi(fields["threads"])}});
    const std::string notes = Decoded<wire::Executable>(*stored)->getNotes();
    if (!notes.empty()) plans.back().update(Json::parse(notes));
  });
  if (networks.size() != 1) {
    fail(SOL_INVALID, "{} networks in the cache have a hash that starts with {}; `solctl cache list` shows them",
         networks.empty() ? "no" : "several", textOf(prefix.substr(0, 64)));
  }
  return textOf(plans);
}

std::string kernelSource(const cache::Store& store, std::string_view symbol) {
  const auto stored = store.get(cache::Kind::Kernel, symbol.substr(std::min<size_t>(symbol.size(), 1)));
  if (!stored) fail(SOL_INVALID, "the kernel's source is no longer in the cache");
  return Decoded<wire::KernelObject>(*stored)->getSource();
}

}  // namespace sol::daemon
