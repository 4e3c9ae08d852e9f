// Which daemon a request goes to: the one at SOL_SOCKET; else the private one under SOL_CWD; else the system daemon, if
// it listens and can serve the request; else this build's private one. A private daemon is started if need be.
#pragma once

#include "client/session.h"

namespace sol::client {

struct Errand {
  bool start = true;   // Whether it may start a daemon.
  bool admin = false;  // Whether it needs an administrator's rights.
  bool own = false;    // Whether to pass over the system daemon.
  // What the system daemon must have, unless it is empty.
  std::string framework;
  std::string device;
  Waiting waiting;
  std::function<void(const std::string&)> notice;  // Hears why the system daemon is passed over.
};

// Calls `talk`, and a few times more if the daemon hangs up. False if none runs and the errand may not start one.
bool converse(const Errand& errand, const std::function<void(Session&)>& talk);

bool isSystem(const Session& session);
// Whether it is the system daemon, and of another build, so that this build's own might answer differently.
bool isForeign(const Session& session);

// The socket at SOL_SOCKET, or else that of this build's private daemon.
std::string ownSocket();

}  // namespace sol::client
