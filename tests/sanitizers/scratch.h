#pragma once

#include <unistd.h>

#include <filesystem>

// A new folder under TMPDIR, which run.sh removes.
inline std::filesystem::path scratchFolder() {
  const std::filesystem::path folder = std::filesystem::temp_directory_path() / std::to_string(getpid());
  std::filesystem::create_directories(folder);
  return folder;
}
