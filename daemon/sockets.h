#pragma once

#include "daemon/config.h"

namespace sol::daemon {

// The sockets that the daemon listens on: those that systemd has handed it, or else its own.
class Sockets {
 public:
  // Puts the paths of those that were handed over into `config`.
  explicit Sockets(Config& config);
  Sockets(const Sockets&) = delete;
  Sockets& operator=(const Sockets&) = delete;
  ~Sockets() { remove(); }

  // False once somebody has deleted the clients' socket.
  bool exist() const;
  // Those of its own.
  void remove() const;
  // Those that it has made, so that the daemon can still remove its sockets once it has given up root.
  void giveFoldersTo(uid_t owner, gid_t group) const;

  Descriptor clients;
  Descriptor administrators;  // Only a shared daemon has one.

 private:
  void takeOver(Config& config);
  void makeFolderFor(const std::string& socket, mode_t mode);
  Descriptor listenOn(const std::string& path, mode_t mode);

  Descriptor lock_;
  std::vector<std::string> own_;
  std::vector<std::string> folders_;
};

}  // namespace sol::daemon
