// Who can change the files that the daemon runs or serves.
#pragma once

#include <filesystem>
#include <string>

#include "support/os/descriptor.h"

namespace sol::daemon {

// Describes how other users can change `path` or its target. Empty if only root and this user can.
std::string exposureOf(const std::filesystem::path& path);

// A file that is held open, so that an upgrade which replaces it does not affect a running daemon.
struct PinnedFile {
  explicit PinnedFile(const std::filesystem::path& path);

  bool isStillAtPath() const;

  std::string path;
  Descriptor file;
};

}  // namespace sol::daemon
