#pragma once

#include "daemon/config/config.h"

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
  // Unlinks the sockets that the daemon has made itself.
  void remove() const;
  // Changes the owner of the folders that it has made, so that the daemon can remove its sockets after giving up root.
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
