#pragma once

#include "daemon/config/config.h"
#include "daemon/config/trust.h"
#include "daemon/scheduling/request_context.h"
#include "daemon/worker/task.capnp.h"

namespace sol::daemon {

struct PluginFile : PinnedFile {
  using PinnedFile::PinnedFile;
  bool confined = true;
  bool usesDriver = false;
  // Identifies the file to the worker pool. Its address cannot, because a reload may reuse that.
  const uint64_t serial = ++lastSerial_;

 private:
  static inline std::atomic<uint64_t> lastSerial_ = 0;
};

// The worker was killed from outside, perhaps by the OOM killer, so its task may be retried.
class Killed : public Error {
 public:
  using Error::Error;
};

class DriverHome;

// One worker process, with one role and at most one plugin. It is killed when this object or the daemon ends.
class WorkerProcess {
 public:
  WorkerProcess(const Config& config, const PinnedFile& program, wire::Setup::Role role, const PluginFile* plugin);
  WorkerProcess(const WorkerProcess&) = delete;
  WorkerProcess& operator=(const WorkerProcess&) = delete;
  ~WorkerProcess();

  // Sends a Task and returns the TaskResult. Once it has thrown, the worker cannot be used again.
  std::string ask(std::string_view task, const RequestContext& context);

  bool alive() const;
  double idleSeconds() const { return secondsSince(lastUsed_); }

 private:
  void readComplaints();
  [[noreturn]] void failForDeath();

  const Limits& limits_;
  std::string name_;
  std::unique_ptr<DriverHome> home_;
  Channel channel_{Descriptor()};
  Descriptor lifeline_;
  Descriptor complaints_;
  std::string lastWords_;
  pid_t pid_ = 0;
  Clock::time_point lastUsed_;
};

}  // namespace sol::daemon
