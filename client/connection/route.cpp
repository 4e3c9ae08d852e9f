#include "client/connection/route.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include "client/connection/daemon.h"
#include "support/host/installation.h"
#include "support/os/process.h"

namespace sol::client {
namespace {

namespace fs = std::filesystem;

constexpr int kAttempts = 4;
constexpr std::chrono::seconds kLongestStart(30);
constexpr std::chrono::seconds kLongestRestart(10);

// A hash of the path of the last system or SOL_SOCKET daemon that was reached. If it is gone, its restart is awaited.
std::atomic<size_t>& lastReached() {
  static std::atomic<size_t> path = 0;
  return path;
}

void tell(const RequestOptions& options, const std::string& text) {
  if (options.notice) options.notice(text);
}

Descriptor reach(const std::string& path, const RequestOptions& options) {
  const size_t mark = std::hash<std::string>()(path);
  Descriptor socket = connectTo(path);
  int cause = errno;
  for (auto left = kLongestRestart / kWaitingPeriod; !socket && options.start && lastReached() == mark; --left) {
    if (left == 0) lastReached() = 0;
    if (options.waiting) options.waiting();
    std::this_thread::sleep_for(kWaitingPeriod);
    socket = connectTo(path);
    cause = errno;
  }
  if (socket) lastReached() = mark;
  errno = cause;
  return socket;
}

void startDaemon(const std::string& socket, const RequestOptions& options) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) failSystem("cannot start the daemon");
  const Descriptor errors(ends[0]);
  Descriptor theirs(ends[1]);
  std::error_code ignored;
  // The path is passed explicitly, because the daemon does not get HOME or XDG_CONFIG_HOME.
  const std::string config = fs::exists(userConfig(), ignored) ? fs::absolute(userConfig()).string() : "/dev/null";
  const pid_t starter =
      spawn({{programPath("sold"), "--background", "--socket", socket, "--store", defaultStore(), "--config", config},
             passedVariables(),
             {{theirs.get(), STDERR_FILENO}}});
  theirs = {};
  // The pipe closes once the daemon serves, or has died.
  pollfd readable{errors.get(), POLLIN, 0};
  for (auto left = kLongestStart / kWaitingPeriod; poll(&readable, 1, kWaitingPeriod.count()) <= 0; --left) {
    if (left == 0) fail(SOL_UNAVAILABLE, "the daemon for {} did not start in {} s", socket, kLongestStart.count());
    if (options.waiting) options.waiting();
  }
  reap(starter);
  std::array<char, 4096> text{};
  if (const ssize_t count = read(errors.get(), text.data(), text.size()); count > 0) {
    fail(SOL_UNAVAILABLE, "the daemon did not start: {}", std::string_view(text.data(), count - 1));
  }
}

std::optional<Session> privateSession(const RequestOptions& options) {
  const std::string path = socketFor(defaultStore());
  Descriptor socket = connectTo(path);
  if (!socket && !options.start) return std::nullopt;
  if (!socket) {
    const Descriptor lock = lockFile(path + ".start", kLongestStart.count(), options.waiting);
    if (socket = connectTo(path); !socket) startDaemon(path, options);
    if (!socket) socket = connectTo(path);
  }
  if (!socket) throw Lost{};
  if (const uid_t uid = peerOf(socket).uid; uid != geteuid() && uid != 0) {
    fail(SOL_UNAVAILABLE, "the daemon at {} belongs to user {}", path, uid);
  }
  return std::make_optional<Session>(std::move(socket), path, options.waiting);
}

// Trusts root, this user, and the owner of the socket's folder. Only root can make that folder, so its owner is the
// service's account. This also works in a container, where the account has another uid or none.
bool isTrusted(const Descriptor& socket) {
  const uid_t uid = peerOf(socket).uid;
  struct stat folder{};
  return uid == 0 || uid == geteuid() ||
         (stat(fs::path(kSystemSocket).parent_path().c_str(), &folder) == 0 && folder.st_uid == uid &&
          (folder.st_mode & (S_IWGRP | S_IWOTH)) == 0);
}

// Why the daemon's revision is incompatible with this client's. Empty if it is compatible.
std::string ageObjectionTo(wire::Greeting::Reader daemon) {
  const std::string release = daemon.hasVersion() ? fmt::format("is SOL {}, which ", viewOf(daemon.getVersion())) : "";
  const bool old = daemon.getRevision() < wire::REVISION;
  if (!old && daemon.getOldestClient() <= wire::REVISION) return "";
  return fmt::format("{}is too {} for this client (protocol revision {}, where the client has {})", release,
                     old ? "old" : "new", daemon.getRevision(), wire::REVISION);
}

// Why the daemon cannot serve the request. Empty if it can.
std::string objectionTo(wire::Greeting::Reader daemon, const RequestOptions& options) {
  const auto lacks = [](capnp::List<capnp::Text>::Reader names, const std::string& name) {
    return !name.empty() && std::ranges::count(vectorOf<std::string>(names), name) == 0;
  };
  if (std::string age = ageObjectionTo(daemon); !age.empty()) return age;
  if (lacks(daemon.getFrameworks(), options.framework)) return "has no plugin for " + options.framework;
  if (lacks(daemon.getDevices(), options.device)) return "has no device " + options.device;
  return "";
}

std::optional<Session> systemSession(const RequestOptions& options) {
  const bool known = lastReached() == std::hash<std::string>()(kSystemSocket);
  // Administrators go straight to their socket: root in a container may have used up root's connections at the other.
  Descriptor socket = options.admin ? connectTo(kSystemAdminSocket) : Descriptor();
  if (!socket) socket = reach(kSystemSocket, options);
  if (!socket && errno == ENOENT && !known) return std::nullopt;
  std::string objection;
  try {
    if (!socket) {
      objection = fmt::format("does not answer ({})", std::generic_category().message(errno));
    } else if (!isTrusted(socket)) {
      objection = fmt::format("belongs to user {}, who is not trusted", peerOf(socket).uid);
    } else {
      auto session = std::make_optional<Session>(std::move(socket), kSystemSocket, options.waiting);
      objection = objectionTo(session->greeting(), options);
      if (objection.empty()) return session;
    }
  } catch (const Mismatch& mismatch) {
    objection = fmt::format("is of another release ({})", mismatch.what());
  }
  lastReached() = 0;
  tell(options,
       fmt::format("the system daemon {}, so a private one is used, which shares nothing with other users", objection));
  return std::nullopt;
}

std::optional<Session> open(const RequestOptions& options, bool systemFails) {
  if (const std::string path = environment("SOL_SOCKET"); !path.empty()) {
    Descriptor socket = reach(path, options);
    if (!socket && options.start) failSystem("cannot reach the daemon at " + path);
    if (!socket) return std::nullopt;
    auto session = std::make_optional<Session>(std::move(socket), path, options.waiting);
    const std::string objection = options.framework.empty() ? "" : ageObjectionTo(session->greeting());
    if (objection.empty()) return session;
    tell(options, fmt::format("the daemon at {} {}, so a private one is used", path, objection));
  } else if (!environment("SOL_CWD").empty()) {
    if (options.notice && access(kSystemSocket, W_OK) == 0) {
      tell(options, "SOL_CWD is set, so the system daemon and its shared cache are passed over");
    }
  } else if (systemFails) {
    tell(options,
         "the system daemon keeps hanging up, so a private one is used, which shares nothing with other users");
  } else if (auto session = options.own ? std::nullopt : systemSession(options)) {
    return session;
  }
  return privateSession(options);
}

}  // namespace

bool converse(const RequestOptions& options, const std::function<void(Session&)>& talk) {
  // The second round falls back to a private daemon if the system daemon keeps dying. Admin requests get none.
  const bool twoRounds =
      !options.admin && !options.own && environment("SOL_SOCKET").empty() && environment("SOL_CWD").empty();
  for (int attempt = 0; attempt < kAttempts * (twoRounds ? 2 : 1); ++attempt) {
    try {
      std::optional<Session> session = open(options, attempt >= kAttempts && lastReached() != 0);
      if (!session) return false;
      const std::string adminSocket = options.admin ? session->greeting().getAdminSocket().cStr() : "";
      if (adminSocket.empty()) {
        talk(*session);
      } else {
        Descriptor socket = connectTo(adminSocket);
        if (!socket) failSystem("that is for the daemon's administrators (try sudo): cannot reach " + adminSocket);
        Session administrator(std::move(socket), adminSocket, options.waiting);
        talk(administrator);
      }
      return true;
    } catch (const Lost&) {
      usleep(20000 << attempt % kAttempts);  // A dying daemon's socket still accepts for a moment.
    } catch (const kj::Exception&) {
      fail(SOL_UNAVAILABLE, "the daemon sent a {}", currentError().what());
    }
  }
  fail(SOL_UNAVAILABLE, "the daemon at {} keeps hanging up",
       options.admin && lastReached() != 0 ? kSystemSocket : socketPath());
}

bool isSystem(const Session& session) { return environment("SOL_SOCKET").empty() && session.path() == kSystemSocket; }

bool isForeign(const Session& session) {
  return isSystem(session) && viewOf(session.greeting().getBuild()) != buildId();
}

std::string socketPath() {
  const std::string chosen = environment("SOL_SOCKET");
  return chosen.empty() ? socketFor(defaultStore()) : chosen;
}

}  // namespace sol::client
