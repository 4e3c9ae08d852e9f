#include "daemon/workers.h"

#include <poll.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <future>

#include "sdk/channel.h"
#include "sdk/installation.h"
#include "sdk/process.h"
#include "sdk/wire.h"

namespace sol::daemon {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kTaskLimit(120);
constexpr std::chrono::seconds kIdleLimit(20);

}  // namespace

class Workers::Process {
 public:
  Process() {
    std::array<int, 2> ends{};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0) failSystem("cannot start a worker");
    channel_ = Channel(Descriptor(ends[0]));
    const Descriptor theirs(ends[1]);
    pid_ = spawn({programPath("sol-worker")}, passedVariables(), {{theirs.get(), 3}, {STDERR_FILENO, STDERR_FILENO}});
  }
  Process(const Process&) = delete;
  Process& operator=(const Process&) = delete;
  ~Process() {
    if (pid_ != 0) end();
  }

  std::string ask(std::string_view task, const std::string& plugin) {
    const auto deadline = Clock::now() + kTaskLimit;
    const auto waiting = [&] {
      if (Clock::now() > deadline)
        fail(SOL_INTERNAL, "the worker for {} took more than {} s", plugin, kTaskLimit.count());
    };
    const auto answer = channel_.send(task) ? channel_.receive(waiting) : std::nullopt;
    if (!answer) fail(SOL_INTERNAL, "the worker for {} {}", plugin, end());
    lastUsed_ = Clock::now();
    return *answer;
  }

  // An idle worker says nothing, so anything to read means that it has gone.
  bool alive() const {
    pollfd readable{channel_.socket().get(), POLLIN, 0};
    return poll(&readable, 1, 0) == 0;
  }
  bool stale() const { return Clock::now() > lastUsed_ + kIdleLimit; }

 private:
  std::string end() {
    kill(pid_, SIGKILL);
    return reap(std::exchange(pid_, 0));
  }

  Channel channel_{Descriptor()};
  pid_t pid_ = 0;
  Clock::time_point lastUsed_;
};

Workers::Workers(int count) : count_(count), free_(count) {}

Workers::~Workers() = default;

std::unique_ptr<Workers::Process> Workers::acquire(int slots) {
  const std::scoped_lock turn(turn_);
  std::unique_lock lock(mutex_);
  released_.wait(lock, [&] { return free_ >= slots; });
  free_ -= slots;
  std::erase_if(idle_, [](const auto& process) { return !process->alive(); });
  if (idle_.empty()) return nullptr;
  std::unique_ptr<Process> process = std::move(idle_.back());
  idle_.pop_back();
  return process;
}

void Workers::release(int slots, std::unique_ptr<Process> process) {
  const std::scoped_lock lock(mutex_);
  free_ += slots;
  if (process) idle_.push_back(std::move(process));
  released_.notify_all();
}

std::string Workers::run(TaskKind kind, const std::string& plugin, std::string_view payload) {
  const std::string task = encode<wire::Task>([&](auto out) {
    out.setKind(kind);
    out.setPlugin(plugin);
    out.setPayload(dataOf(payload));
  });
  const int slots = kind == TaskKind::MEASURE ? count_ : 1;
  std::unique_ptr<Process> process = acquire(slots);
  std::string answer;
  try {
    if (!process) process = std::make_unique<Process>();
    answer = process->ask(task, plugin);
  } catch (...) {
    release(slots, nullptr);
    throw;
  }
  release(slots, std::move(process));

  const Decoded<wire::TaskResult> result(answer);
  std::string text(viewOf(result->getPayload()));
  if (result->getStatus() != SOL_OK) throw Error(static_cast<SolStatus>(result->getStatus()), text);
  return text;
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
  std::vector<std::future<void>> threads(std::min<size_t>(count, count_));
  for (auto& thread : threads) thread = std::async(std::launch::async, drain);
  for (auto& thread : threads) thread.get();
}

void Workers::dismissIdle() {
  const std::scoped_lock lock(mutex_);
  std::erase_if(idle_, [](const auto& process) { return process->stale(); });
}

}  // namespace sol::daemon
