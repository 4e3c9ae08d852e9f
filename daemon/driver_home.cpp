#include "daemon/driver_home.h"

#include <unistd.h>

#include <csignal>
#include <cstdlib>

#include "sdk/error.h"
#include "sdk/installation.h"

namespace sol::daemon {

namespace fs = std::filesystem;

DriverHome::DriverHome() {
  constexpr std::string_view kPrefix = "driver-";
  const fs::path parent = localFolder();
  std::error_code ignored;
  for (const auto& entry : fs::directory_iterator(parent, ignored)) {
    const std::string name = entry.path().filename();
    const auto daemon =
        static_cast<pid_t>(name.starts_with(kPrefix) ? std::strtol(&name[kPrefix.size()], nullptr, 10) : 0);
    if (daemon > 0 && kill(daemon, 0) != 0 && errno == ESRCH) fs::remove_all(entry.path(), ignored);
  }
  path_ = parent / fmt::format("{}{}-XXXXXX", kPrefix, getpid());
  if (mkdtemp(path_.data()) == nullptr) failSystem("cannot make a folder for a driver in " + parent.string());
}

DriverHome::~DriverHome() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

}  // namespace sol::daemon
