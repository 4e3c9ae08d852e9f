#include "client/remote/command.h"

#include <poll.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>
#include <wordexp.h>

#include <array>
#include <csignal>
#include <thread>

#include "sdk/error.h"
#include "support/os/process.h"
#include "support/text/text.h"

namespace sol::client {
namespace {

// A runner sends a heartbeat every second while it works.
constexpr std::chrono::seconds kLongestSilence(20);
constexpr std::chrono::seconds kLongestLogin(120);
constexpr size_t kLongestBanner = 1U << 16U;
constexpr size_t kLastWordsBytes = 400;

}  // namespace

RemoteCommand::RemoteCommand(const std::vector<std::string>& words, std::string shown)
    : shown_(std::move(shown)), complaints_(memfd_create("complaints", MFD_CLOEXEC)), owner_(getpid()) {
  std::array<int, 2> ends{};
  if (!complaints_ || socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data()) != 0)
    failSystem("cannot start " + shown_);
  socket_ = Descriptor(ends[0]);
  const Descriptor theirs(ends[1]);
  // With this process's terminal, so that ssh can ask for a password.
  pid_ = spawn(
      {.words = words,
       .inherited = {{theirs.get(), STDIN_FILENO}, {theirs.get(), STDOUT_FILENO}, {complaints_.get(), STDERR_FILENO}},
       .distance = Distance::None,
       .shown = shown_});
}

RemoteCommand::~RemoteCommand() {
  if (pid_ != 0 && owner_ == getpid()) end();
}

std::optional<int> RemoteCommand::end() {
  shutdown(socket_.get(), SHUT_RDWR);
  const pid_t pid = std::exchange(pid_, 0);
  for (int status = 0, looks = 0; looks < 100; ++looks) {
    if (waitpid(pid, &status, WNOHANG) != 0) return status;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  kill(pid, SIGKILL);
  reap(pid);
  return std::nullopt;
}

bool RemoteCommand::isAlive() const {
  pollfd state{socket_.get(), POLLRDHUP, 0};
  return failure_.empty() && owner_ == getpid() && poll(&state, 1, 0) <= 0;
}

void RemoteCommand::abandon(const std::string& why) {
  const std::optional<int> status = end();
  std::string cause = why;
  if (cause.empty()) {
    cause = !status                ? "it has closed its output"
            : WIFSIGNALED(*status) ? fmt::format("it died of signal {}", WTERMSIG(*status))
                                   : fmt::format("it exited with status {}", WEXITSTATUS(*status));
  }
  std::string said = readWhole(complaints_);
  said.erase(said.find_last_not_of("\r\n ") + 1);
  said.erase(0, said.size() - std::min(said.size(), kLastWordsBytes));
  failure_ = fmt::format("the connection through {} is lost: {}{}", shown_, cause,
                         said.empty() ? "" : "; it said: " + printable(said));
  throw Error(SOL_UNAVAILABLE, failure_);
}

// The timeout counts polls instead of reading a clock, so that time while this process is suspended does not count.
void RemoteCommand::await(short events, std::chrono::seconds limit, const Waiting& waiting) {
  if (!failure_.empty()) throw Error(SOL_UNAVAILABLE, failure_);
  if (owner_ != getpid())
    fail(SOL_UNAVAILABLE, "the connection through {} belongs to the process that this one was forked from", shown_);
  pollfd state{socket_.get(), events, 0};
  for (auto left = limit / kWaitingPeriod; poll(&state, 1, kWaitingPeriod.count()) <= 0;) {
    if (waiting) waiting();
    if (--left == 0) abandon(fmt::format("it has been silent for {} s", limit.count()));
  }
}

void RemoteCommand::write(std::string_view bytes) {
  while (!bytes.empty()) {
    await(POLLOUT, kLongestSilence, {});
    const ssize_t count = sendSome(socket_.get(), bytes, -1);
    if (count < 0 && errno != EAGAIN && errno != EINTR) abandon("");
    if (count > 0) bytes.remove_prefix(count);
  }
}

size_t RemoteCommand::readSome(std::span<char> bytes, std::chrono::seconds limit, const Waiting& waiting) {
  await(POLLIN, limit, waiting);
  const ssize_t count = recv(socket_.get(), bytes.data(), bytes.size(), MSG_DONTWAIT);
  if (count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR)) abandon("");
  return std::max<ssize_t>(count, 0);
}

void RemoteCommand::read(std::span<char> bytes) {
  while (!bytes.empty()) bytes = bytes.subspan(readSome(bytes, kLongestSilence, {}));
}

std::string RemoteCommand::awaitLine(std::string_view start, const Waiting& waiting) {
  std::string line;
  for (size_t count = 0; count < kLongestBanner; ++count) {
    char letter = 0;
    if (readSome({&letter, 1}, kLongestLogin, waiting) == 0) continue;
    if (letter != '\n') {
      line += letter;
    } else if (!line.starts_with(start)) {
      line.clear();
    } else {
      if (line.ends_with('\r')) abandon("it goes through a terminal, which changes bytes; leave out its -t");
      return line.substr(start.size());
    }
  }
  abandon("it prints something else than SOL's runner does");
}

std::vector<std::string> wordsOf(const std::string& command) {
  wordexp_t found{};
  if (command.find('\0') != std::string::npos || wordexp(command.c_str(), &found, WRDE_NOCMD) != 0)
    fail(SOL_INVALID, "\"{}\" is not one plain command, such as \"ssh board\"", printable(clipped(command, 200)));
  std::vector<std::string> words(found.we_wordv, found.we_wordv + found.we_wordc);
  wordfree(&found);
  if (words.empty()) fail(SOL_INVALID, "the command that leads to the device is empty");
  return words;
}

}  // namespace sol::client
