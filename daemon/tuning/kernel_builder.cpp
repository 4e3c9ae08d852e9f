#include "daemon/tuning/kernel_builder.h"

#include <spdlog/spdlog.h>

#include "support/crypto/digest.h"
#include "support/text/text.h"

namespace sol::daemon {

std::string KernelBuilder::run(TaskKind kind, std::string_view payload) const {
  return services_.workers.run(context_, kind, device_.plugin->file.get(), payload);
}

Decoded<wire::Measurement> KernelBuilder::time(TaskKind kind, std::string_view payload) const {
  const std::string answer = device_.remote ? services_.remoteTrials.run(context_, kind, payload, client_)
                                            : services_.workers.run(context_, kind, device_.runtimeFile.get(), payload);
  return Decoded<wire::Measurement>(answer);
}

void KernelBuilder::writeTarget(wire::Target::Builder out) const {
  out.setArchitecture(target_.architecture);
  out.setThreads(target_.threads);
  out.setExtensions(target_.extensions);
  out.setDeterminism(target_.determinism);
  out.setOptions(target_.options);
}

cache::Key KernelBuilder::keyOf(std::string_view graph, const std::string& schedule) const {
  return cache::kernelKey(digest(graph), schedule, target_);
}

BuiltKernel KernelBuilder::build(std::string_view graph, const std::string& schedule) {
  const cache::Key key = keyOf(graph, schedule);
  const std::string symbol = key.id();
  const auto compile = [&](const Listener&) {
    if (auto stored = services_.store.get(key, context_.user)) return std::move(stored->value);
    const std::string request = encode<wire::KernelRequest>([&](auto out) {
      writeTarget(out.initTarget());
      out.setKernel(dataOf(graph));
      out.setSchedule(schedule);
      out.setSymbol(symbol);
    });
    std::string made = services_.workers.runInSlot(context_, TaskKind::COMPILE, device_.plugin->file.get(), request);
    services_.store.put(key, made, context_.user);
    const std::scoped_lock lock(mutex_);
    compiled_.insert(symbol);
    return made;
  };
  const auto stored = services_.store.get(key, context_.user);
  FairQueue& queue = services_.workers.queueFor(TaskKind::COMPILE);
  const Decoded<wire::KernelObject> object(stored ? stored->value
                                                  : services_.singleFlight.share(key.id(), context_, compile, &queue));
  const std::scoped_lock lock(mutex_);
  return {symbol, std::string(viewOf(object->getCode())), compiled_.contains(symbol), schedule};
}

BuiltKernel KernelBuilder::buildOrHeuristic(std::string_view graph, const std::string& schedule) {
  try {
    return build(graph, schedule);
  } catch (const Error& error) {
    context_.check();
    if (schedule.empty()) throw;
    spdlog::warn("a kernel gets its heuristic schedule: {}", printable(clipped(error.what(), 1024)));
    return build(graph, "");
  }
}

std::string KernelBuilder::link(const std::vector<BuiltKernel>& kernels) const {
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
