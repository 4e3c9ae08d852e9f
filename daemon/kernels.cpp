#include "daemon/kernels.h"

#include <spdlog/spdlog.h>

#include "sdk/digest.h"
#include "sdk/text.h"
#include "sdk/wire.h"

namespace sol::daemon {

std::string KernelForge::run(TaskKind kind, std::string_view payload) const {
  return services_.workers.run(ticket_, kind, device_.plugin->file.get(), payload);
}

Decoded<wire::Measurement> KernelForge::time(TaskKind kind, std::string_view payload) const {
  const std::string answer = device_.remote ? services_.remoteTrials.run(ticket_, kind, payload, client_)
                                            : services_.workers.run(ticket_, kind, device_.runtimeFile.get(), payload);
  return Decoded<wire::Measurement>(answer);
}

void KernelForge::writeTarget(wire::Target::Builder out) const {
  out.setArchitecture(target_.architecture);
  out.setThreads(target_.threads);
  out.setExtensions(target_.extensions);
  out.setDeterminism(target_.determinism);
  out.setOptions(target_.options);
}

cache::Key KernelForge::keyOf(std::string_view graph, const std::string& schedule) const {
  return cache::kernelKey(digest(graph), schedule, target_);
}

BuiltKernel KernelForge::build(std::string_view graph, const std::string& schedule) {
  const cache::Key key = keyOf(graph, schedule);
  const std::string symbol = key.id();
  const auto compile = [&](const Listener&) {
    if (auto stored = services_.store.get(key, ticket_.user)) return std::move(stored->value);
    const std::string request = encode<wire::KernelRequest>([&](auto out) {
      writeTarget(out.initTarget());
      out.setKernel(dataOf(graph));
      out.setSchedule(schedule);
      out.setSymbol(symbol);
    });
    std::string made = services_.workers.runInTurn(ticket_, TaskKind::COMPILE, device_.plugin->file.get(), request);
    services_.store.put(key, made, ticket_.user);
    const std::scoped_lock lock(mutex_);
    compiled_.insert(symbol);
    return made;
  };
  const auto stored = services_.store.get(key, ticket_.user);
  Turns& queue = services_.workers.queueFor(TaskKind::COMPILE);
  const Decoded<wire::KernelObject> object(stored ? stored->value
                                                  : services_.flights.share(key.id(), ticket_, compile, &queue));
  const std::scoped_lock lock(mutex_);
  return {symbol, std::string(viewOf(object->getCode())), compiled_.contains(symbol), schedule};
}

BuiltKernel KernelForge::buildOrHeuristic(std::string_view graph, const std::string& schedule) {
  try {
    return build(graph, schedule);
  } catch (const Error& error) {
    ticket_.check();
    if (schedule.empty()) throw;
    spdlog::warn("a kernel gets its heuristic schedule: {}", printable(clipped(error.what(), 1024)));
    return build(graph, "");
  }
}

std::string KernelForge::link(const std::vector<BuiltKernel>& kernels) const {
  std::map<std::string_view, std::string_view> distinct;
  for (const BuiltKernel& kernel : kernels) distinct.emplace(kernel.symbol, kernel.code);
  return run(TaskKind::LINK, encode<wire::LinkRequest>([&](auto out) {
               writeTarget(out.initTarget());
               auto objects = out.initObjects(distinct.size());
               unsigned position = 0;
               for (const auto& [symbol, code] : distinct) objects.set(position++, dataOf(code));
             }));
}

}  // namespace sol::daemon
