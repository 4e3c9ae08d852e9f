// Reads NumPy's .npz files, which are zip archives of .npy files.
#pragma once

#include <filesystem>

#include "client/program/array.h"

namespace sol::solctl {

struct NamedArray {
  std::string name;
  program::Array array;
};

// By its first bytes. False for anything but a regular file, so that a pipe is not drained.
bool isNpz(const std::filesystem::path& path);
// In the archive's order.
std::vector<NamedArray> readNpz(const std::filesystem::path& path);

}  // namespace sol::solctl
