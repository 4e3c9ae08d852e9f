#include "client/route.h"

#include <fcntl.h>
#include <poll.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <thread>

#include "sdk/installation.h"
#include "sdk/process.h"

namespace sol::client {
namespace {

namespace fs = std::filesystem;

constexpr int kAttempts = 4;
constexpr std::chrono::seconds kLongestStart(30);
constexpr std::chrono::seconds kLongestRestart(10);

// A hash of the socket that this process reached last, if others start its daemon. That one is worth waiting for.
std::atomic<size_t>& lastReached() {
  static std::atomic<size_t> path = 0;
  return path;
}

void tell(const Errand& errand, const std::string& text) {
  if (errand.notice) errand.notice(text);
}

Descriptor reach(const std::string& path, const Errand& errand) {
  const size_t mark = std::hash<std::string>()(path);
  Descriptor socket = connectTo(path);
  int cause = errno;
  for (auto left = kLongestRestart / kWaitingPeriod; !socket && errand.start && lastReached() == mark; --left) {
    if (left == 0) lastReached() = 0;
    if (errand.waiting) errand.waiting();
    std::this_thread::sleep_for(kWaitingPeriod);
    socket = connectTo(path);
    cause = errno;
  }
  if (socket) lastReached() = mark;
  errno = cause;
  return socket;
}

void startDaemon(const std::string& socket, const Errand& errand) {
  std::array<int, 2> ends{};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) failSystem("cannot start the daemon");
  const Descriptor errors(ends[0]);
  Descriptor theirs(ends[1]);
  std::error_code ignored;
  // The daemon does not get the variables that would lead it to the user's file.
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
    if (errand.waiting) errand.waiting();
  }
  reap(starter);
  std::array<char, 4096> text{};
  if (const ssize_t count = read(errors.get(), text.data(), text.size()); count > 0) {
    fail(SOL_UNAVAILABLE, "the daemon did not start: {}", std::string_view(text.data(), count - 1));
  }
}

std::optional<Session> privateSession(const Errand& errand) {
  const std::string path = ownSocket();
  Descriptor socket = connectTo(path);
  if (!socket && !errand.start) return std::nullopt;
  if (!socket) {
    const Descriptor lock = lockFile(path + ".start", kLongestStart.count(), errand.waiting);
    if (socket = connectTo(path); !socket) startDaemon(path, errand);
    if (!socket) socket = connectTo(path);
  }
  if (!socket) throw Lost{};
  if (const uid_t uid = peerOf(socket).uid; uid != geteuid() && uid != 0) {
    fail(SOL_UNAVAILABLE, "the daemon at {} belongs to user {}", path, uid);
  }
  return std::make_optional<Session>(std::move(socket), path, errand.waiting);
}

// Only root can make the socket's folder, so its owner is the service's account. That holds in a container too, where
// both have another number, or none.
bool isTrusted(const Descriptor& socket) {
  const uid_t uid = peerOf(socket).uid;
  struct stat folder{};
  return uid == 0 || uid == geteuid() ||
         (stat(fs::path(kSystemSocket).parent_path().c_str(), &folder) == 0 && folder.st_uid == uid &&
          (folder.st_mode & (S_IWGRP | S_IWOTH)) == 0);
}

// Empty if it can serve the errand.
std::string objectionTo(wire::Greeting::Reader daemon, const Errand& errand) {
  const auto lacks = [](capnp::List<capnp::Text>::Reader names, const std::string& name) {
    return !name.empty() && std::ranges::count(vectorOf<std::string>(names), name) == 0;
  };
  const std::string release = daemon.hasVersion() ? fmt::format("is SOL {}, which ", viewOf(daemon.getVersion())) : "";
  if (daemon.getRevision() < wire::REVISION)
    return fmt::format("{}is too old for this client ({})", release, version());
  if (daemon.getOldestClient() > wire::REVISION)
    return fmt::format("{}is too new for this client ({})", release, version());
  if (lacks(daemon.getFrameworks(), errand.framework)) return "has no plugin for " + errand.framework;
  if (lacks(daemon.getDevices(), errand.device)) return "has no device " + errand.device;
  return "";
}

std::optional<Session> systemSession(const Errand& errand) {
  const bool known = lastReached() == std::hash<std::string>()(kSystemSocket);
  // Straight to their own socket, since root in a container may have used up root's connections at the other.
  Descriptor socket = errand.admin ? connectTo(kSystemAdminSocket) : Descriptor();
  if (!socket) socket = reach(kSystemSocket, errand);
  if (!socket && errno == ENOENT && !known) return std::nullopt;
  std::string objection;
  try {
    if (!socket) {
      objection = fmt::format("does not answer ({})", std::generic_category().message(errno));
    } else if (!isTrusted(socket)) {
      objection = fmt::format("belongs to user {}, who is not trusted", peerOf(socket).uid);
    } else {
      auto session = std::make_optional<Session>(std::move(socket), kSystemSocket, errand.waiting);
      objection = objectionTo(session->greeting(), errand);
      if (objection.empty()) return session;
    }
  } catch (const Mismatch& mismatch) {
    objection = fmt::format("is of another release ({})", mismatch.what());
  }
  lastReached() = 0;
  tell(errand,
       fmt::format("the system daemon {}, so a private one is used, which shares nothing with other users", objection));
  return std::nullopt;
}

std::optional<Session> open(const Errand& errand, bool systemFails) {
  if (const std::string path = environment("SOL_SOCKET"); !path.empty()) {
    Descriptor socket = reach(path, errand);
    if (!socket && errand.start) failSystem("cannot reach the daemon at " + path);
    if (!socket) return std::nullopt;
    return std::make_optional<Session>(std::move(socket), path, errand.waiting);
  }
  if (!environment("SOL_CWD").empty()) {
    if (errand.notice && access(kSystemSocket, W_OK) == 0) {
      tell(errand, "SOL_CWD is set, so the system daemon and its shared cache are passed over");
    }
  } else if (systemFails) {
    tell(errand, "the system daemon keeps hanging up, so a private one is used, which shares nothing with other users");
  } else if (auto session = errand.own ? std::nullopt : systemSession(errand)) {
    return session;
  }
  return privateSession(errand);
}

void talkAsAdministrator(const std::string& path, const Errand& errand, const std::function<void(Session&)>& talk) {
  Descriptor socket = connectTo(path);
  if (!socket) failSystem("that is for the daemon's administrators (try sudo): cannot reach " + path);
  Session session(std::move(socket), path, errand.waiting);
  talk(session);
}

}  // namespace

bool converse(const Errand& errand, const std::function<void(Session&)>& talk) {
  // A second round is for a system daemon that cannot stay up. Its administrators get no stand-in.
  const bool twoRounds =
      !errand.admin && !errand.own && environment("SOL_SOCKET").empty() && environment("SOL_CWD").empty();
  for (int attempt = 0; attempt < kAttempts * (twoRounds ? 2 : 1); ++attempt) {
    try {
      std::optional<Session> session = open(errand, attempt >= kAttempts && lastReached() != 0);
      if (!session) return false;
      const std::string adminSocket = errand.admin ? session->greeting().getAdminSocket().cStr() : "";
      adminSocket.empty() ? talk(*session) : talkAsAdministrator(adminSocket, errand, talk);
      return true;
    } catch (const Lost&) {
      usleep(20000 << attempt % kAttempts);  // A dying daemon's socket still accepts for a moment.
    } catch (const kj::Exception&) {
      fail(SOL_UNAVAILABLE, "the daemon sent a {}", currentError().what());
    }
  }
  fail(SOL_UNAVAILABLE, "the daemon at {} keeps hanging up",
       errand.admin && lastReached() != 0 ? kSystemSocket : ownSocket());
}

bool isSystem(const Session& session) { return environment("SOL_SOCKET").empty() && session.path() == kSystemSocket; }

bool isForeign(const Session& session) {
  return isSystem(session) && viewOf(session.greeting().getBuild()) != buildId();
}

std::string ownSocket() {
  const std::string chosen = environment("SOL_SOCKET");
  return chosen.empty() ? socketFor(defaultStore()) : chosen;
}

}  // namespace sol::client
