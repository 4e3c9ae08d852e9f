#include "daemon/pool/worker_process.h"

#include <fcntl.h>
#include <poll.h>
#include <spdlog/spdlog.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#include <csignal>

#include "daemon/worker/descriptors.h"
#include "sdk/wire.h"
#include "support/host/installation.h"
#include "support/os/process.h"
#include "support/text/text.h"

namespace sol::daemon {
namespace {

namespace fs = std::filesystem;

constexpr size_t kLastWordsBytes = 1024;

// The end to read from, and the one to write to.
std::pair<Descriptor, Descriptor> makePipe() {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) failSystem("cannot start a worker");
  return {Descriptor(ends[0]), Descriptor(ends[1])};
}

[[noreturn]] void failForMemory(const std::string& worker, const Limits& limits) {
  fail(SOL_INVALID, "{} ran out of memory; its limit is {} (limits.worker_memory)", worker,
       bytesText(limits.workerBytes));
}

}  // namespace

// The one folder that a worker's GPU driver may write to. It is removed with the worker, or by a later daemon.
class DriverHome {
 public:
  DriverHome() {
    constexpr std::string_view kPrefix = "driver-";
    const fs::path parent = localFolder();
    std::error_code ignored;
    for (const auto& entry : fs::directory_iterator(parent, ignored)) {
      const std::string name = entry.path().filename();
      const auto daemon =
          static_cast<pid_t>(name.starts_with(kPrefix) ? std::strtol(&name[kPrefix.size()], nullptr, 10) : 0);
      if (daemon > 0 && kill(daemon, 0) != 0 && errno == ESRCH) fs::remove_all(entry.path(), ignored);
    }
    path_ = parent / fmt::format("{}{}-XXXXXX", kPrefix, getpid());
    if (mkdtemp(path_.data()) == nullptr) failSystem("cannot make a folder for a driver in " + parent.string());
  }
  DriverHome(const DriverHome&) = delete;
  DriverHome& operator=(const DriverHome&) = delete;
  ~DriverHome() {
    std::error_code ignored;
    fs::remove_all(path_, ignored);
  }

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

WorkerProcess::WorkerProcess(const Config& config, const PinnedFile& program, wire::Setup::Role role,
                             const PluginFile* plugin)
    : limits_(config.limits),
      name_(plugin == nullptr ? "the worker that checks networks" : "the worker for " + plugin->path) {
  std::array<int, 2> ends{};
  if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) failSystem("cannot start a worker");
  channel_ = Channel(Descriptor(ends[0]));
  const Descriptor socket(ends[1]);
  Descriptor lifeline;
  Descriptor complaints;
  std::tie(lifeline, lifeline_) = makePipe();
  std::tie(complaints_, complaints) = makePipe();
  std::vector<Inherited> inherited{{lifeline.get(), worker::kLifeline},
                                   {complaints.get(), STDERR_FILENO},
                                   {socket.get(), worker::kSocket},
                                   {program.file.get(), worker::kProgram}};
  if (plugin != nullptr) inherited.push_back({plugin->file.get(), worker::kPlugin});
  std::vector<std::string> variables = passedVariables();
  if (plugin != nullptr && plugin->usesDriver) home_ = std::make_unique<DriverHome>();
  const std::string home = home_ ? home_->path() : "";
  // A driver may keep files, and run a linker.
  if (!home.empty())
    variables.insert(variables.end(),
                     {"HOME=" + home, "TMPDIR=" + home, "XDG_RUNTIME_DIR=" + home, "PATH=/usr/bin:/bin"});
  // Not a new session: the kernel's autogroup scheduling would then give it a full CPU share, whatever its niceness.
  pid_ = spawn({{program.path}, variables, inherited, worker::kProgram, Distance::Group});
  channel_.send(encode<wire::Setup>([&](auto out) {
    out.setRole(role);
    if (plugin != nullptr) out.setPlugin(plugin->isStillAtPath() ? plugin->path : descriptorPath(worker::kPlugin));
    out.setMemoryBytes(limits_.workerBytes);
    out.setConfined(plugin == nullptr || plugin->confined);
    out.setShared(config.shared);
    const std::vector<std::string> hidden = config.privatePaths();
    fillList(out.initHidden(hidden.size()), hidden);
    out.setDriverHome(home);
  }));
}

WorkerProcess::~WorkerProcess() {
  if (pid_ == 0) return;
  kill(-pid_, SIGKILL);
  reap(pid_);
}

void WorkerProcess::readComplaints() {
  std::array<char, 65536> chunk;
  pollfd readable{complaints_.get(), POLLIN, 0};
  const ssize_t count = poll(&readable, 1, 0) > 0 ? read(complaints_.get(), chunk.data(), chunk.size()) : 0;
  if (count > 0) lastWords_.append(chunk.data(), count);
  lastWords_.erase(0, std::max(lastWords_.size(), kLastWordsBytes) - kLastWordsBytes);
}

void WorkerProcess::failForDeath() {
  kill(-pid_, SIGKILL);
  const int status = reap(std::exchange(pid_, 0));
  readComplaints();
  if (!lastWords_.empty()) spdlog::warn("{} said: {}", name_, printable(lastWords_));
  if (lastWords_.find("out of memory") != std::string::npos || lastWords_.find("bad_alloc") != std::string::npos) {
    failForMemory(name_, limits_);
  }
  if (!WIFSIGNALED(status)) fail(SOL_INTERNAL, "{} exited with status {}", name_, WEXITSTATUS(status));
  const int signal = WTERMSIG(status);
  const std::string message = fmt::format("{} died of signal {} ({})", name_, signal, strsignal(signal));
  if (signal == SIGKILL || signal == SIGTERM) throw Killed(SOL_INTERNAL, message);
  throw Error(SOL_INTERNAL, message);
}

std::string WorkerProcess::ask(std::string_view task, const RequestContext& context) {
  const auto start = Clock::now();
  const auto waiting = [&] {
    context.check();
    readComplaints();
    if (secondsSince(start) > limits_.taskSeconds) {
      fail(SOL_INVALID, "{} has taken more than the limit of {} (limits.task_time)", name_,
           secondsText(limits_.taskSeconds));
    }
  };
  lastWords_.clear();
  std::optional<std::string> answer = channel_.send(task, waiting) ? channel_.receive(waiting) : std::nullopt;
  if (!answer) failForDeath();
  const Decoded<wire::TaskResult> result(*answer);
  if (result->getStatus() == SOL_UNAVAILABLE && viewOf(result->getPayload()) == "out of memory")
    failForMemory(name_, limits_);
  lastUsed_ = Clock::now();
  return std::move(*answer);
}

// An idle worker says nothing, so anything to read means that it has gone.
bool WorkerProcess::alive() const {
  pollfd readable{channel_.socket().get(), POLLIN, 0};
  return poll(&readable, 1, 0) == 0;
}

}  // namespace sol::daemon
