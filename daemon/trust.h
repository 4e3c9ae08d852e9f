// Who can change the files that the daemon runs or serves.
#pragma once

#include <filesystem>
#include <string>

#include "sdk/descriptor.h"

namespace sol::daemon {

// Empty if only root and this user can change `path`, or what it leads to. Otherwise it says how others can.
std::string exposureOf(const std::filesystem::path& path);

// A file as it was when the daemon started. An upgrade that replaces it changes nothing for a running daemon.
struct PinnedFile {
  explicit PinnedFile(const std::filesystem::path& path);

  bool isStillAtPath() const;

  std::string path;
  Descriptor file;
};

}  // namespace sol::daemon
