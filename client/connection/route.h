// Which daemon a request goes to: the one at SOL_SOCKET; else the private one under SOL_CWD; else the system daemon, if
// it listens and can serve the request; else this build's private one. A private daemon is started if need be.
#pragma once

#include "client/connection/session.h"

namespace sol::client {

struct RequestOptions {
  bool start = true;   // Whether it may start a daemon.
  bool admin = false;  // Whether it needs an administrator's rights.
  bool own = false;    // Whether to skip the system daemon.
  // The framework and the device that the system daemon must have plugins for. Empty for no requirement.
  std::string framework;
  std::string device;
  Waiting waiting;
  std::function<void(const std::string&)> notice;  // Is told why the system daemon is skipped.
};

// Calls `talk` with a session, and retries if the daemon hangs up. False if no daemon runs and none may be started.
bool converse(const RequestOptions& options, const std::function<void(Session&)>& talk);

bool isSystem(const Session& session);
// Whether it is the system daemon, and of another build, so that this build's own might answer differently.
bool isForeign(const Session& session);

}  // namespace sol::client
