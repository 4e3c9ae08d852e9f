// Reads and writes NumPy's .npy files.
#pragma once

#include <filesystem>

#include "client/program/array.h"

namespace sol::solctl {

program::Array readNpy(const std::filesystem::path& path);
// The format lacks bfloat16, which becomes float32.
void writeNpy(const std::filesystem::path& path, const program::Array& array);

}  // namespace sol::solctl
