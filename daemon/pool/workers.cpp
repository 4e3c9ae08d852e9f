#include "daemon/pool/workers.h"

#include <future>

#include "sdk/refusals.h"
#include "sdk/wire.h"
#include "support/host/installation.h"

namespace sol::daemon {
namespace {

using Role = wire::Setup::Role;

constexpr double kIdleSeconds = 20;
constexpr int kAttempts = 3;

Role roleOf(TaskKind kind) {
  using enum TaskKind;
  switch (kind) {
    case INSPECT_FRAMEWORK:
    case PARSE: return Role::PARSER;
    case CONFINEMENT:
    case CHECK:
    case COMPARE:
    case PRINT: return Role::CHECKER;
    case INSPECT_RUNTIME:
    case SURVEY:
    case MEASURE:
    case BENCHMARK_PLANS: return Role::TIMER;
    default: return Role::COMPILER;
  }
}

uint64_t serialOf(const PluginFile* plugin) { return plugin == nullptr ? 0 : plugin->serial; }

bool reads(TaskKind kind) { return roleOf(kind) == Role::PARSER || roleOf(kind) == Role::CHECKER; }

}  // namespace

Workers::Workers(const Config& config)
    : config_(config),
      program_(programPath("sol-worker")),
      reading_(config.workers, config.workers),
      generating_(config.workers, config.workers) {}

FairQueue& Workers::queueFor(TaskKind kind) { return reads(kind) ? reading_ : generating_; }

Workers::Staff Workers::hire(cache::User user, Role role, const PluginFile* plugin) {
  const Post post(user, role, serialOf(plugin));
  Staff hired;
  std::unique_lock lock(mutex_);
  const auto found =
      std::ranges::find_if(idle_, [&](const auto& each) { return each.first == post && each.second.alive(); });
  if (found != idle_.end()) hired.splice(hired.end(), idle_, found);
  lock.unlock();
  if (hired.empty()) {
    hired.emplace_back(std::piecewise_construct, std::tuple(post),
                       std::forward_as_tuple(config_, program_, role, plugin));
  }
  return hired;
}

// Returns a worker to the idle list. If that is over its limit, the oldest one is moved into `worker` to be ended.
void Workers::keep(Staff& worker) {
  const std::scoped_lock lock(mutex_);
  idle_.splice(idle_.begin(), worker);
  if (idle_.size() > 4 * config_.workers) worker.splice(worker.end(), idle_, std::prev(idle_.end()));
}

std::string Workers::run(const RequestContext& context, TaskKind kind, const PluginFile* plugin,
                         std::string_view payload) {
  const FairQueue::Slot slot =
      queueFor(kind).take(context, roleOf(kind) == Role::TIMER && kind != TaskKind::INSPECT_RUNTIME);
  return runInSlot(context, kind, plugin, payload);
}

std::string Workers::runInSlot(const RequestContext& context, TaskKind kind, const PluginFile* plugin,
                               std::string_view payload) {
  const std::string task = encode<wire::Task>([&](auto out) {
    out.setKind(kind);
    out.setPayload(dataOf(payload));
  });
  for (int attempt = 1;; ++attempt) {
    try {
      Staff worker = hire(context.user, roleOf(kind), plugin);
      const Decoded<wire::TaskResult> result(worker.front().second.ask(task, context));
      if (const bool once = kind == TaskKind::SURVEY && payload.empty(); !once && (!config_.shared || !reads(kind)))
        keep(worker);
      std::string text(viewOf(result->getPayload()));
      if (result->getStatus() == SOL_OK) return text;
      throw Error(static_cast<SolStatus>(std::min<uint32_t>(result->getStatus(), SOL_INTERNAL)), text,
                  readRefusals(result->getRefusals()));
    } catch (const Killed&) {
      if (attempt == kAttempts) throw;
    }
  }
}

void Workers::forEach(size_t count, const std::function<void(size_t)>& body) const {
  std::atomic<size_t> next = 0;
  const auto drain = [&] {
    try {
      for (size_t i = next++; i < count; i = next++) body(i);
    } catch (...) {
      next = count;
      throw;
    }
  };
  std::vector<std::future<void>> threads(std::min<size_t>(count, config_.workers));
  for (auto& thread : threads) thread = std::async(std::launch::async, drain);
  for (auto& thread : threads) thread.get();
}

void Workers::dismiss(cache::User user, const PluginFile* plugin) {
  const std::scoped_lock lock(mutex_);
  idle_.remove_if([&](const auto& each) { return each.first == Post(user, Role::TIMER, serialOf(plugin)); });
}

void Workers::dismissIdle() {
  const std::scoped_lock lock(mutex_);
  idle_.remove_if([](const auto& each) { return each.second.idleSeconds() > kIdleSeconds || !each.second.alive(); });
}

}  // namespace sol::daemon
