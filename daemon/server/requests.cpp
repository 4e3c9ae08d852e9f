#include "daemon/server/requests.h"

#include "cache/transfer/transfer.h"
#include "daemon/compile/pipeline.h"
#include "daemon/compile/retuning.h"
#include "daemon/messages/json.h"
#include "daemon/reports/explanations.h"
#include "daemon/reports/reports.h"
#include "daemon/tuning/tuning_record.h"
#include "support/crypto/digest.h"
#include "support/host/installation.h"

namespace sol::daemon {
namespace {

constexpr size_t kRememberedJobs = 1024;

Reply reportReply(const std::string& text) {
  return replyWith([&](auto out) { out.setReport(text); });
}

}  // namespace

Request::Request(std::string_view bytes, Caller caller, RequestContext context)
    : message(bytes), caller(caller), context(std::move(context)) {
  // This follows every pointer. If they overlapped, a small message could stand for a huge one.
  if (message->totalSize().wordCount * sizeof(capnp::word) > bytes.size())
    fail(SOL_INVALID, "malformed message: its parts overlap");
  if (message->isHello()) fail(SOL_INVALID, "malformed message: a client says hello first, and once");
  if (message->which() > wire::ClientMessage::RELOAD_PLUGINS) fail(SOL_INVALID, "malformed message: unknown request");
}

Reply Requests::greeting(const Caller& caller) const {
  std::vector<std::string> frameworks;
  const auto plugins = services_.plugins.get();
  const std::vector<std::string> devices = plugins->deviceNames();
  for (const Plugin& plugin : plugins->all()) {
    if (!plugin.device && plugin.failure.empty()) frameworks.push_back(plugin.name);
  }
  return replyWith([&](auto out) {
    out.setHello(wire::PROTOCOL_VERSION);
    auto greeting = out.initGreeting();
    greeting.setVersion(std::string(version()));
    greeting.setBuild(std::string(buildId()));
    greeting.setRevision(wire::REVISION);
    greeting.setOldestClient(wire::OLDEST_CLIENT);
    fillList(greeting.initFrameworks(frameworks.size()), frameworks);
    fillList(greeting.initDevices(devices.size()), devices);
    if (!caller.admin) greeting.setAdminSocket(services_.config.adminSocket);
  });
}

cache::Scope Requests::scopeOf(const Request& request) const {
  return request.message->getAll() || !services_.config.shared ? cache::Scope() : request.caller.user;
}

std::optional<Reply> Requests::answerAtOnce(const Request& request, size_t connections) {
  const wire::ClientMessage::Reader message = *request.message;
  const char* reserved = message.isStop()                                      ? "stop"
                         : message.isImportBatch() || message.isImportTuning() ? "import"
                         : message.isReloadPlugins()                           ? "reload"
                         : message.getAll()                                    ? "--all"
                                                                               : nullptr;
  if (reserved != nullptr && !request.caller.admin) {
    fail(SOL_INVALID, "{} is for administrators, who ask at {}", reserved, services_.config.adminSocket);
  }
  if (message.isCompile()) return answerFromStore(services_, request.context, message.getCompile());
  if (message.isTimed()) {
    services_.remoteTrials.take(request.caller.user, message.getTimed());
    return replyWith([](auto out) { out.setDone(); });
  }
  if (message.isSource() && !services_.remote.enabled())
    return reportReply(kernelSource(services_, scopeOf(request), viewOf(message.getSource())));
  if (!message.isReport() || takesLong(message.getReport())) return std::nullopt;
  return reportReply(report(message.getReport(), services_, scopeOf(request), connections));
}

Reply Requests::answerInTime(const Request& request, const Listener& listener) {
  const wire::ClientMessage::Reader message = *request.message;
  if (message.isCompile()) return answerByCompiling(services_, request.context, message.getCompile(), listener);
  if (message.isTune()) return reportReply(tuneNetwork(services_, request.context, message.getTune(), listener));
  if (message.isSource()) return reportReply(kernelSource(services_, scopeOf(request), viewOf(message.getSource())));
  const FairQueue::Slot slot = chores_.take(request.context);
  const cache::Scope scope = scopeOf(request);
  services_.store.usageIndex().flush();
  if (message.isClearCache()) {
    clearCache(request);
    return replyWith([](auto out) { out.setDone(); });
  }
  if (message.isReloadPlugins()) {
    services_.plugins.reload(services_.config.shared ? "" : message.getReloadPlugins().cStr());
    spdlog::info("reloaded the plugins");
    return reportReply(report(wire::ClientMessage::Topic::PLUGINS, services_, scope, 0));
  }
  if (message.isExportAfter()) {
    const cache::Batch batch =
        exportBatch(services_.store, scope, viewOf(message.getExportAfter()).substr(0, 256), services_.config.keyring);
    return replyWith([&](auto out) {
      out.initBatch().setEntries(dataOf(batch.entries));
      out.getBatch().setCount(batch.count);
      out.getBatch().setLast(batch.last);
    });
  }
  if (message.isReport()) return reportReply(report(message.getReport(), services_, scope, 0));
  if (message.isExplain()) return reportReply(explainNetwork(services_.store, scope, viewOf(message.getExplain())));
  if (message.isShow()) return reportReply(showNetwork(services_, request.context, scope, viewOf(message.getShow())));
  return reportReply(upkeepReport(request));
}

std::string Requests::upkeepReport(const Request& request) {
  const wire::ClientMessage::Reader message = *request.message;
  cache::Store& store = services_.store;
  if (message.isExportTuning()) return exportTuning(store, scopeOf(request));
  if (message.isImportTuning()) return importTuning(store, viewOf(message.getImportTuning()));
  if (message.isVerify()) {
    const cache::Verdict verdict = store.verify(scopeOf(request));
    return textOf({{"whole", verdict.whole}, {"damaged", verdict.damaged}});
  }
  if (message.isImportBatch()) {
    const cache::Imported imported =
        importBatch(store, viewOf(message.getImportBatch()), services_.config.keyring, message.getUnverified());
    return textOf({{"added", imported.added}, {"present", imported.present}, {"too_large", imported.tooLarge}});
  }
  const double unused = message.getPrune().getUnusedSeconds();
  if (!(unused >= 0)) fail(SOL_INVALID, "an entry cannot be unused for {} s", unused);
  const int64_t usedBefore = cache::timestamp() - static_cast<int64_t>(std::min(unused, 4e9) * 1e9);
  const cache::Usage pruned = store.prune(scopeOf(request), usedBefore, message.getPrune().getKeepBytes());
  return textOf({{"pruned", pruned.entries}, {"bytes", pruned.bytes}});
}

// A user's maintenance requests are serialized, so a job's second process returns only after the first has cleared.
void Requests::clearCache(const Request& request) {
  if (const std::string_view job = viewOf(request.message->getClearCache()); !job.empty()) {
    const std::string token = digest(job);
    const std::scoped_lock lock(mutex_);
    std::deque<std::string>& tokens = clearedFor_[request.caller.user];
    if (std::ranges::find(tokens, token) != tokens.end()) return;
    tokens.push_back(token);
    if (tokens.size() > kRememberedJobs) tokens.pop_front();
  }
  const cache::Usage cleared = services_.store.clear(scopeOf(request));
  spdlog::info("{} cleared {} entries", nameOf(request.caller.user), cleared.entries);
}

Reply Requests::failure(const Error& error, const Request* request) {
  // A plugin has named the operators that it lacks, which the client then leaves to its framework.
  if (error.status() == SOL_UNSUPPORTED && !error.refusals().empty()) return failureReply(error);
  const bool left = request != nullptr && request->context.stop.stop_requested();
  services_.activity.update([&](Activity::Totals& totals) {
    uint64_t& count = left ? totals.cancelled : totals.failures;
    ++count;
  });
  if (!left) spdlog::warn("a request failed: {}", printable(clipped(error.what(), 1024)));
  return failureReply(error);
}

}  // namespace sol::daemon
