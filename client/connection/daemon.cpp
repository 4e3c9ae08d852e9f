#include "client/connection/daemon.h"

#include <fcntl.h>
#include <poll.h>
#include <unistd.h>

#include <nlohmann/json.hpp>

#include "client/connection/archive.h"
#include "client/connection/route.h"
#include "client/remote/remote.h"
#include "support/host/installation.h"

namespace sol::client {
namespace {

void writePrecision(wire::Precision::Builder out, const Precision& precision) {
  out.setDtype(precision.dtype);
  out.setPurpose(static_cast<wire::Precision::Purpose>(precision.purpose));
  fillList(out.initAlways(precision.always.size()), precision.always);
  fillList(out.initFollow(precision.follow.size()), precision.follow);
  auto accumulators = out.initAccumulators(precision.accumulators.size());
  for (unsigned i = 0; const auto& [name, dtype] : precision.accumulators) {
    accumulators[i].setOperator(name);
    accumulators[i++].setDtype(dtype);
  }
}

void writeRequest(wire::CompileRequest::Builder out, const CompileRequest& request) {
  out.setFramework(request.framework);
  out.setModel(dataOf(request.network.model));
  auto options = out.initOptions();
  options.setDevice(request.place.device);
  options.setThreads(request.place.threads);
  options.setAutotuning(request.autotuning);
  options.setDeterminism(request.determinism);
  if (!request.network.frozen.empty())
    fillList(options.initFrozen(request.network.frozen.size()), request.network.frozen);
  if (!request.precision.dtype.empty()) writePrecision(options.initPrecision(), request.precision);
  options.setKeepLayouts(request.keepLayouts);
  if (!request.compilerOptions.empty()) options.setCompilerOptions(request.compilerOptions);
  if (request.place.remote) Remote::numbered(*request.place.remote).describe(options.initRemote());
  auto policy = out.initPolicy();
  policy.setTuneMore(request.tuneMore);
  if (!request.place.gpu.empty()) policy.setGpu(request.place.gpu);
  fillList(policy.initDimensions(request.network.dimensions.size()), request.network.dimensions);
  policy.setCompile(request.compile);
  policy.setBudgetSeconds(request.budgetSeconds);
  policy.setName(request.name);
}

// Makes the session run the daemon's tuning trials on the remote device with that number, if one is given.
void lend(Session& session, std::optional<uint32_t> number) {
  if (!number) return;
  session.onTrial = [&remote = Remote::numbered(*number), path = session.path()](wire::Trial::Reader trial) {
    std::string measurement;
    std::string failure;
    try {
      measurement = runTrial(remote, trial);
    } catch (const Error& error) {
      if (!remote.isAlive())
        fail(error.status(), "{}; the trials that were finished are kept, and tuning goes on from them next time",
             error.what());
      failure = error.what();
    }
    Descriptor socket = connectTo(path);
    if (!socket) throw Lost{};
    Session(std::move(socket), path, {}).ask([&](auto out) {
      auto timed = out.initTimed();
      timed.setTicket(trial.getTicket());
      timed.setMeasurement(dataOf(measurement));
      timed.setFailure(failure);
    });
  };
}

Compiled awaitPlan(Session& session, const CompileRequest& request, const Observer& observer) {
  lend(session, request.place.remote);
  session.send([&](auto out) { writeRequest(out.initCompile(), request); });
  for (;;) {
    const Answer answer = session.receive();
    if (answer->isCompiling()) {
      const auto network = answer->getCompiling();
      if (observer.compiling) {
        observer.compiling(network.getHash(), vectorOf<std::string>(network.getInputs()),
                           vectorOf<std::string>(network.getOutputs()));
      }
      if (observer.missed && network.getMiss().size() > 0) observer.missed(network.getMiss());
    } else if (answer->isProgress() && observer.progress) {
      const auto progress = answer->getProgress();
      observer.progress(progress.getStage(), progress.getDone(), progress.getTotal());
    } else if (answer->isCompiled()) {
      const auto compiled = answer->getCompiled();
      if (observer.notice && compiled.hasWarning()) observer.notice(compiled.getWarning());
      return {readWhole(session.channel().takeAttachment()),
              compiled.getHash(),
              compiled.getHit(),
              compiled.getKernelsCompiled(),
              compiled.getKernelHits(),
              compiled.getTuningTrials(),
              compiled.getMiss()};
    }
  }
}

bool hasOwnStore() {
  try {
    return std::filesystem::exists(defaultStore());
  } catch (const std::exception&) {  // A user may have no home.
    return false;
  }
}

RequestOptions optionsFor(const QueryOptions& query) { return {.admin = query.all, .notice = query.notice}; }

// `system`, if given, is set to whether the system daemon answered.
Answer ask(const RequestOptions& options, const QueryOptions& query, const Question& question, bool* system = nullptr,
           std::optional<uint32_t> remote = {}) {
  std::optional<Answer> answer;
  converse(options, [&](Session& session) {
    if (system != nullptr) *system = isSystem(session);
    lend(session, remote);
    answer = session.ask([&](auto out) {
      question(out);
      out.setAll(query.all);
    });
  });
  if (!answer) fail(SOL_UNAVAILABLE, "no daemon is running at {}", socketPath());
  return std::move(*answer);
}

std::string askForReport(const QueryOptions& query, const Question& question) {
  return ask(optionsFor(query), query, question)->getReport();
}

// A network that the system daemon could not compile is in the private one's store.
std::string askAboutNetwork(const QueryOptions& query, const Question& question, std::optional<uint32_t> remote = {}) {
  bool system = false;
  try {
    return ask(optionsFor(query), query, question, &system, remote)->getReport();
  } catch (const Error&) {
    if (!system || !hasOwnStore() || (remote && !Remote::numbered(*remote).isAlive())) throw;
    return ask({.own = true}, query, question, nullptr, remote)->getReport();
  }
}

}  // namespace

Compiled compile(const CompileRequest& request, const Observer& observer) {
  const std::string name = request.place.device.substr(0, request.place.device.find(':'));
  RequestOptions options{
      .framework = request.framework, .device = name, .waiting = observer.waiting, .notice = observer.notice};
  Compiled result{};
  bool foreign = false;
  bool system = false;
  const auto talk = [&](Session& session) {
    system = isSystem(session);
    foreign = isForeign(session);
    result = awaitPlan(session, request, observer);
  };
  try {
    converse(options, talk);
  } catch (const Error& error) {
    // Another build's plugins may lack an operator that this one's have.
    const bool tooOld = foreign && error.status() == SOL_UNSUPPORTED;
    // The greeting lists the plugins that use drivers, but not the devices that the daemon can reach through them.
    const bool blind = system && std::string_view(error.what()).starts_with(wire::NO_SUCH_DEVICE->cStr());
    if (!tooOld && !blind) throw;
    options.own = true;
    try {
      converse(options, talk);
    } catch (const Error& again) {
      throw tooOld && again.status() == SOL_UNAVAILABLE ? error : again;
    }
    const std::string reason = tooOld ? "is too old for a network" : "cannot reach the device " + request.place.device;
    if (observer.notice) observer.notice(fmt::format("the system daemon {}, so a private one has compiled it", reason));
  }
  return result;
}

std::string report(Topic topic, const QueryOptions& query) {
  return askForReport(query, [&](auto out) { out.setReport(static_cast<wire::ClientMessage::Topic>(topic)); });
}

std::string explain(const std::string& prefix, const QueryOptions& query) {
  return askAboutNetwork(query, [&](auto out) { out.setExplain(prefix); });
}

std::string show(const std::string& prefix, const QueryOptions& query) {
  return askAboutNetwork(query, [&](auto out) { out.setShow(prefix); });
}

std::string kernelSource(const std::string& symbol, const QueryOptions& query) {
  return askAboutNetwork(query, [&](auto out) { out.setSource(symbol); });
}

std::string prune(double unusedSeconds, uint64_t keepBytes, const QueryOptions& query) {
  return askForReport(query, [&](auto out) {
    out.initPrune().setUnusedSeconds(unusedSeconds);
    out.getPrune().setKeepBytes(keepBytes);
  });
}

std::string verify(const QueryOptions& query) {
  return askForReport(query, [](auto out) { out.setVerify(); });
}

std::string exportCache(const std::string& file, const QueryOptions& query) {
  ArchiveWriter archive(file);
  uint64_t entries = 0;
  std::string last;
  converse(optionsFor(query), [&](Session& session) {
    for (;;) {
      const Answer answer = session.ask([&](auto out) {
        out.setExportAfter(last);
        out.setAll(query.all);
      });
      if (answer->getBatch().getCount() == 0) return;
      archive.add(viewOf(answer->getBatch().getEntries()));
      entries += answer->getBatch().getCount();
      last = answer->getBatch().getLast();
    }
  });
  return nlohmann::ordered_json{{"exported", entries}, {"bytes", archive.finish()}}.dump();
}

std::string importCache(const std::string& file, const Notice& notice, bool unverified) {
  ArchiveReader archive(file);
  nlohmann::ordered_json totals{{"added", 0}, {"present", 0}, {"too_large", 0}};
  std::optional<std::string> batch = archive.next();
  converse({.admin = true, .notice = notice}, [&](Session& session) {
    for (; batch; batch = archive.next()) {
      const Answer answer = session.ask([&](auto out) {
        out.setImportBatch(dataOf(*batch));
        out.setUnverified(unverified);
      });
      const auto counts = nlohmann::json::parse(viewOf(answer->getReport()));
      for (const auto& [key, total] : totals.items()) total = total.get<uint64_t>() + counts.value(key, uint64_t{0});
    }
  });
  return totals.dump();
}

std::string tune(const std::string& prefix, bool exhaustive, double seconds, const QueryOptions& query,
                 std::optional<uint32_t> remote) {
  const auto question = [&](auto out) {
    auto request = out.initTune();
    request.setNetwork(prefix);
    request.setExhaustive(exhaustive);
    request.setSeconds(seconds);
    if (!remote) return;
    request.setDevice(Remote::numbered(*remote).target());
    Remote::numbered(*remote).describe(request.initRemote());
  };
  return askAboutNetwork(query, question, remote);
}

std::string reloadPlugins(const Notice& notice) {
  std::string path;
  const auto folders = pluginFolders();
  for (size_t i = 1; i < folders.size(); ++i) path += folders[i].string() + ":";
  return ask({.admin = true, .notice = notice}, {}, [&](auto out) { out.setReloadPlugins(path); })->getReport();
}

std::string exportTuning(const std::string& file, const QueryOptions& query) {
  DraftFile draft(file);
  const auto records = nlohmann::ordered_json::parse(askForReport(query, [](auto out) { out.setExportTuning(); }));
  draft.write(records.dump(1) + "\n");
  return nlohmann::ordered_json{{"exported", records.at("records").size()}, {"bytes", draft.finish()}}.dump();
}

std::string importTuning(const std::string& file, const Notice& notice) {
  const Descriptor source(open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!source) failSystem("cannot read " + file);
  if (!std::filesystem::is_regular_file(file)) fail(SOL_INVALID, "cannot read {}: it is not a plain file", file);
  if (std::filesystem::file_size(file) > kMaxFrameBytes / 2)
    fail(SOL_INVALID, "{} is past the limit of {} bytes", file, kMaxFrameBytes / 2);
  const std::string text = readWhole(source);
  try {
    return ask({.admin = true, .notice = notice}, {}, [&](auto out) { out.setImportTuning(dataOf(text)); })
        ->getReport();
  } catch (const Error& error) {
    fail(error.status(), "cannot import {}: {}", file, error.what());
  }
}

std::optional<std::string> status(const Notice& notice) {
  std::optional<std::string> text;
  converse({.start = false, .notice = notice}, [&](Session& session) {
    text = session.ask([](auto out) { out.setReport(wire::ClientMessage::Topic::STATUS); })->getReport();
  });
  return text;
}

void clearCache(const std::string& job, const QueryOptions& query) {
  const auto question = [&](auto out) { out.setClearCache(job); };
  bool foreign = false;
  ask(optionsFor(query), query, question, &foreign);
  if (foreign && hasOwnStore()) ask({.own = true}, query, question);
}

bool stop() {
  return converse({.start = false, .admin = true}, [](Session& session) {
    // Under systemd the peer's pid is 1, and from another PID namespace 0. Then it only waits for the hang-up.
    const pid_t pid = peerOf(session.channel().socket()).pid;
    constexpr long kPidfdOpen = 434;  // On every architecture, from Linux 5.3 on. Older headers lack it.
    const Descriptor process(pid > 1 ? static_cast<int>(syscall(kPidfdOpen, pid, 0)) : -1);
    try {
      session.ask([](auto out) { out.setStop(); });
    } catch (const Lost&) {
      pollfd exited{process.get(), POLLIN, 0};
      if (process) poll(&exited, 1, 5000);
    }
  });
}

}  // namespace sol::client
