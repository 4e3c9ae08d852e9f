// NumPy's files of one array.
#pragma once

#include <filesystem>

#include "client/flow/array.h"

namespace sol::solctl {

flow::Array readNpy(const std::filesystem::path& path);
// The format lacks bfloat16, which becomes float32.
void writeNpy(const std::filesystem::path& path, const flow::Array& array);

}  // namespace sol::solctl
