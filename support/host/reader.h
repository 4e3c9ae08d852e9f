// The host's side of sol/reader.h.
#pragma once

#include <sol/reader.h>

#include "support/host/plugin_library.h"

namespace sol {

// Loads a reader plugin, like the functions in plugin_library.h.
const SolReaderPlugin& loadReader(const std::filesystem::path& path);

// A file in the first plugin folder that has it.
std::filesystem::path pluginPath(const std::string& file);

}  // namespace sol
