#pragma once

#include "daemon/config.h"
#include "daemon/driver_home.h"
#include "daemon/ticket.h"
#include "daemon/trust.h"
#include "daemon/worker/task.capnp.h"

namespace sol::daemon {

struct PluginFile : PinnedFile {
  using PinnedFile::PinnedFile;
  bool confined = true;
  bool usesDriver = false;
  // Workers go by it, since after a reload another file may have this one's address.
  const uint64_t serial = nextSerial();

 private:
  static uint64_t nextSerial();
};

// The worker was killed from outside, perhaps for want of memory, so its task may be tried again.
class Killed : public Error {
 public:
  using Error::Error;
};

// One child, with one role and at most one plugin. It is killed when this ends, or when the daemon does.
class WorkerProcess {
 public:
  WorkerProcess(const Config& config, const PinnedFile& program, wire::Setup::Role role, const PluginFile* plugin);
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;
  ~WorkerProcess();

  // From a Task to a TaskResult. Once it has thrown, the worker is of no more use.
  std::string ask(std::string_view task, const Ticket& ticket);

  bool alive() const;
  double idleSeconds() const { return secondsSince(lastUsed_); }

 private:
  void readComplaints();
  [[noreturn]] void failForDeath();

  const Limits& limits_;
  std::string name_;
  std::optional<DriverHome> home_;
  Channel channel_{Descriptor()};
  Descriptor lifeline_;
  Descriptor complaints_;
  std::string lastWords_;
  pid_t pid_ = 0;
  Clock::time_point lastUsed_;
};

}  // namespace sol::daemon
