#pragma once

#include <sol/plugin.h>

#include <exception>
#include <string>

#include "daemon/worker/task.capnp.h"

namespace sol::worker {

// What a worker of one role can do.
class Tasks {
 public:
  // Loads the plugin. If that fails, so does every task.
  explicit Tasks(wire::Setup::Reader setup);

  std::string run(wire::Task::Reader task) const;

  std::string confinementGaps;

 private:
  const SolFrameworkPlugin* framework_ = nullptr;
  const SolCompilerPlugin* compiler_ = nullptr;
  const SolRuntimePlugin* runtime_ = nullptr;
  std::exception_ptr failure_;
};

}  // namespace sol::worker
