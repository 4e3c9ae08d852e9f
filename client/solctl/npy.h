// Reads and writes NumPy's .npy files.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "client/program/array.h"

namespace sol::solctl {

program::Array readNpy(const std::filesystem::path& path);
// Copies the next bytes of a stream, and returns their number. That is less than `wanted` only at the end.
using ReadBytes = std::function<int64_t(char* to, int64_t wanted)>;
// If the stream's length is given, the header must agree with it.
program::Array readNpy(const ReadBytes& read, std::optional<uint64_t> length);
// The format lacks bfloat16, which becomes float32.
void writeNpy(const std::filesystem::path& path, const program::Array& array);

}  // namespace sol::solctl
