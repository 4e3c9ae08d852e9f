#include "client/daemon.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <array>
#include <chrono>

#include "sdk/channel.h"
#include "sdk/installation.h"
#include "sdk/process.h"
#include "sdk/schemas/protocol.capnp.h"
#include "sdk/wire.h"

namespace sol::client {
namespace {

using Answer = Decoded<wire::DaemonMessage>;

constexpr int kAttempts = 4;
constexpr int kPatienceSeconds = 30;

// Thrown when the daemon hangs up.
struct Lost {};

bool awaitReadable(const Descriptor& file) {
  pollfd readable{file.get(), POLLIN, 0};
  int ready = 0;
  while ((ready = poll(&readable, 1, kPatienceSeconds * 1000)) < 0 && errno == EINTR) {
  }
  return ready > 0;
}

// Returns once the daemon listens, or has died without a word.
void startDaemon(const std::string& socket) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) failSystem("cannot start the daemon");
  const Descriptor errors(ends[0]);
  {
    const Descriptor theirs(ends[1]);
    reap(spawn({programPath("sold"), "--background", "--socket", socket, "--store", defaultStore()}, passedVariables(),
               {{theirs.get(), STDERR_FILENO}}));
  }
  if (!awaitReadable(errors))
    fail(SOL_UNAVAILABLE, "the daemon for {} did not start in {} s", socket, kPatienceSeconds);
  std::array<char, 4096> text{};
  if (const ssize_t count = read(errors.get(), text.data(), text.size()); count > 0) {
    fail(SOL_UNAVAILABLE, "the daemon did not start: {}", std::string_view(text.data(), count - 1));
  }
}

class Session {
 public:
  Session(Descriptor socket, std::string path) : channel_(std::move(socket)), path_(std::move(path)) {
    const uid_t uid = peerOf(channel_.socket()).uid;
    if (environment("SOL_SOCKET").empty() && uid != geteuid() && uid != 0) {
      fail(SOL_UNAVAILABLE, "the daemon at {} belongs to user {}", path_, uid);
    }
    send([](auto out) { out.setHello(wire::PROTOCOL_VERSION); });
    if (!awaitReadable(channel_.socket())) fail(SOL_UNAVAILABLE, "the daemon at {} does not answer", path_);
    if (!receive()->isHello()) fail(SOL_UNAVAILABLE, "the program at {} is not SOL's daemon", path_);
  }

  template <class Fill>
  void send(Fill&& fill) {
    if (!channel_.send(encode<wire::ClientMessage>(fill))) throw Lost{};
  }

  // Throws the daemon's failures.
  Answer receive(const std::function<void()>& waiting = {}) {
    const std::optional<std::string> bytes = channel_.receive(waiting);
    if (!bytes) throw Lost{};
    Answer answer(*bytes);
    if (answer->isFailure()) {
      throw Error(static_cast<SolStatus>(answer->getFailure().getStatus()), answer->getFailure().getMessage());
    }
    return answer;
  }

  Channel& channel() { return channel_; }

 private:
  Channel channel_;
  std::string path_;
};

Descriptor reachOrStart(const std::string& path) {
  if (Descriptor socket = connectTo(path)) return socket;
  if (!environment("SOL_SOCKET").empty()) failSystem("cannot reach the daemon at " + path);
  const Descriptor lock = lockFile(path + ".start", kPatienceSeconds);
  if (Descriptor socket = connectTo(path)) return socket;
  startDaemon(path);
  return connectTo(path);
}

// False if no daemon runs and `start` forbids one.
bool converse(bool start, const std::function<void(Session&)>& talk) {
  const std::string path = socketPath();
  for (int attempt = 0; attempt < kAttempts; ++attempt) {
    Descriptor socket = start ? reachOrStart(path) : connectTo(path);
    if (!socket && !start) return false;
    if (!socket) continue;
    try {
      Session session(std::move(socket), path);
      talk(session);
      return true;
    } catch (const Lost&) {
      usleep(20000 << attempt);  // A dying daemon's socket still accepts for a moment.
    } catch (const kj::Exception&) {
      fail(SOL_UNAVAILABLE, "the daemon at {} sent a {}", path, currentError().what());
    }
  }
  fail(SOL_UNAVAILABLE, "the daemon at {} hung up {} times", path, kAttempts);
}

void writeRequest(wire::CompileRequest::Builder out, const CompileRequest& request) {
  out.setFramework(request.framework);
  out.setModel(dataOf(request.model));
  auto options = out.initOptions();
  options.setDevice(request.device);
  options.setThreads(request.threads);
  options.setAutotuning(request.autotuning);
  options.setDeterminism(request.determinism);
  auto policy = out.initPolicy();
  fillList(policy.initDimensions(request.dimensions.size()), request.dimensions);
  policy.setCompile(request.compile);
  policy.setBudgetSeconds(request.budgetSeconds);
  policy.setName(request.name);
  fillList(policy.initSizes(request.sizes.size()), request.sizes);
}

std::optional<std::string> ask(bool start, const std::function<void(wire::ClientMessage::Builder)>& question) {
  std::optional<std::string> text;
  converse(start, [&](Session& session) {
    session.send(question);
    text = session.receive()->getReport();
  });
  return text;
}

}  // namespace

std::string socketPath() {
  const std::string chosen = environment("SOL_SOCKET");
  return chosen.empty() ? socketFor(defaultStore()) : chosen;
}

Compiled compile(const CompileRequest& request, const Observer& observer) {
  Compiled result{};
  converse(true, [&](Session& session) {
    session.send([&](auto out) { writeRequest(out.initCompile(), request); });
    for (;;) {
      const Answer answer = session.receive(observer.waiting);
      if (answer->isCompiling() && observer.compiling) {
        const auto network = answer->getCompiling();
        observer.compiling(network.getHash(), vectorOf<std::string>(network.getInputs()),
                           vectorOf<std::string>(network.getOutputs()));
      } else if (answer->isProgress() && observer.progress) {
        const auto progress = answer->getProgress();
        observer.progress(progress.getStage(), progress.getDone(), progress.getTotal());
      } else if (answer->isCompiled()) {
        const auto compiled = answer->getCompiled();
        result = {readWhole(session.channel().takeAttachment()),
                  compiled.getHash(),
                  compiled.getHit(),
                  compiled.getKernelsCompiled(),
                  compiled.getKernelHits(),
                  compiled.getTuningTrials()};
        return;
      }
    }
  });
  return result;
}

std::string report(Topic topic) {
  return ask(true, [&](auto out) { out.setReport(static_cast<wire::ClientMessage::Topic>(topic)); }).value_or("");
}

std::string explain(const std::string& prefix) {
  return ask(true, [&](auto out) { out.setExplain(prefix); }).value_or("");
}

std::string kernelSource(const std::string& symbol) {
  return ask(true, [&](auto out) { out.setSource(symbol); }).value_or("");
}

std::optional<std::string> status() {
  return ask(false, [](auto out) { out.setReport(wire::ClientMessage::Topic::STATUS); });
}

void clearCache(const std::string& job) {
  converse(true, [&](Session& session) {
    session.send([&](auto out) { out.setClearCache(job); });
    session.receive();
  });
}

bool stop() {
  return converse(false, [](Session& session) {
    // Missing for a daemon in another PID namespace; then the end of the connection has to do.
    const Descriptor process(static_cast<int>(syscall(SYS_pidfd_open, peerOf(session.channel().socket()).pid, 0)));
    session.send([](auto out) { out.setStop(); });
    if (!awaitReadable(process ? process : session.channel().socket()))
      fail(SOL_UNAVAILABLE, "the daemon does not stop");
  });
}

}  // namespace sol::client
