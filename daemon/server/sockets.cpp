#include "daemon/server/sockets.h"

#include <fcntl.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

#include <sstream>

#include "support/os/environment.h"

namespace sol::daemon {
namespace {

constexpr int kFirstHandedOver = 3;

bool isSocket(const std::string& path) {
  struct stat status{};
  return lstat(path.c_str(), &status) == 0 && S_ISSOCK(status.st_mode);
}

// Fails if another daemon listens there. It retries, because a dying daemon still accepts for a moment.
void requireVacant(const std::string& path) {
  for (int attempt = 0; connectTo(path); ++attempt) {
    if (attempt == 10) fail(SOL_UNAVAILABLE, "another daemon listens on {}", path);
    usleep(50'000);
  }
}

}  // namespace

Sockets::Sockets(Config& config) {
  takeOver(config);
  if (!clients) {
    makeFolderFor(config.socket, config.shared ? 0755 : 0700);
    requireVacant(config.socket);
    lock_ = lockFile(config.socket + ".lock", 5);
    clients = listenOn(config.socket, config.shared ? 0666 : 0600);
  }
  if (config.shared && !administrators) {
    if (config.adminSocket == config.socket)
      fail(SOL_INVALID, "administrators need another socket than {}", config.socket);
    makeFolderFor(config.adminSocket, 0700);
    requireVacant(config.adminSocket);
    administrators = listenOn(config.adminSocket, 0600);
  }
}

// As sd_listen_fds(3) describes it. The administrators' is the one named "admin".
void Sockets::takeOver(Config& config) {
  if (environment("LISTEN_PID") != std::to_string(getpid())) return;
  const int64_t count = std::strtol(environment("LISTEN_FDS").c_str(), nullptr, 10);
  std::istringstream names(environment("LISTEN_FDNAMES"));
  for (int fd = kFirstHandedOver; fd < kFirstHandedOver + count; ++fd) {
    std::string name;
    std::getline(names, name, ':');
    sockaddr_un address{};
    socklen_t size = sizeof address - 1;
    if (getsockname(fd, reinterpret_cast<sockaddr*>(&address), &size) != 0 || address.sun_family != AF_UNIX) {
      fail(SOL_INVALID, "descriptor {} was handed over, and is not a Unix socket", fd);
    }
    fcntl(fd, F_SETFD, FD_CLOEXEC);
    fcntl(fd, F_SETFL, O_NONBLOCK);
    if (name == "admin") {
      administrators = Descriptor(fd);
      config.adminSocket = address.sun_path;
    } else {
      clients = Descriptor(fd);
      config.socket = address.sun_path;
    }
  }
}

void Sockets::makeFolderFor(const std::string& socket, mode_t mode) {
  const std::string folder = std::filesystem::path(socket).parent_path();
  if (mkdir(folder.c_str(), mode) == 0) {
    chmod(folder.c_str(), mode);
    folders_.push_back(folder);
  } else if (errno != EEXIST) {
    failSystem("cannot make " + folder);
  }
}

void Sockets::giveFoldersTo(uid_t owner, gid_t group) const {
  for (const std::string& folder : folders_) {
    if (lchown(folder.c_str(), owner, group) != 0) failSystem("cannot give away " + folder);
  }
}

Descriptor Sockets::listenOn(const std::string& path, mode_t mode) {
  const sockaddr_un address = socketAddress(path);
  Descriptor listener(socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  if (isSocket(path)) unlink(path.c_str());
  const mode_t usual = umask(~mode & 0777U);
  const bool bound = listener && bind(listener.get(), reinterpret_cast<const sockaddr*>(&address), sizeof address) == 0;
  umask(usual);
  if (!bound || listen(listener.get(), SOMAXCONN) != 0) failSystem("cannot listen on " + path);
  own_.push_back(path);
  return listener;
}

bool Sockets::exist() const { return !lock_ || isSocket(own_.front()); }

void Sockets::remove() const {
  for (const std::string& path : own_) unlink(path.c_str());
}

}  // namespace sol::daemon
