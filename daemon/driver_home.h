#pragma once

#include <filesystem>

namespace sol::daemon {

// The one folder that a worker's driver may write to. It goes with the worker, or after its daemon has died.
class DriverHome {
 public:
  DriverHome();
  DriverHome(const DriverHome&) = delete;
  DriverHome& operator=(const DriverHome&) = delete;
  ~DriverHome();

  const std::string& path() const { return path_; }

 private:
  std::string path_;
};

}  // namespace sol::daemon
