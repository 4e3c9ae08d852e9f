#include "daemon/kernels.h"

#include "sdk/wire.h"

namespace sol::daemon {

std::string KernelForge::run(TaskKind kind, std::string_view payload) const {
  return services_.compilers.run(kind, device_.plugin->path, payload);
}

void KernelForge::writeTarget(wire::Target::Builder out) const {
  out.setArchitecture(target_.architecture);
  out.setThreads(target_.threads);
}

BuiltKernel KernelForge::build(const std::string& hash, std::string_view graph, const std::string& schedule) {
  const cache::Key key = cache::kernelKey(hash, schedule, target_);
  const std::string symbol = "k" + key.hash();
  const Decoded<wire::KernelObject> object(services_.flights.share(key.hash(), [&](const Listener&) {
    if (auto stored = services_.store.get(key)) return std::move(*stored);
    std::string made = run(TaskKind::COMPILE, encode<wire::KernelRequest>([&](auto out) {
                             writeTarget(out.initTarget());
                             out.setKernel(dataOf(graph));
                             out.setSchedule(schedule);
                             out.setSymbol(symbol);
                           }));
    services_.store.put(key, made);
    const std::scoped_lock lock(mutex_);
    compiled_.insert(symbol);
    return made;
  }));
  const std::scoped_lock lock(mutex_);
  return {symbol, std::string(viewOf(object->getCode())), compiled_.contains(symbol)};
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
