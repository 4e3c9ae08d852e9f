// The compiler half of a GPU plugin, but for its last step.
#pragma once

#include <sol/plugin.h>

#include "plugins/devices/common/source.h"

namespace sol::gpu {

struct Emitted {
  std::string source;
  std::string code;  // For the runtime half.
};

struct Backend {
  const char* name;  // Of the plugin, its devices and its runtime.
  std::string version;
  std::vector<Target> targets;
  std::vector<std::string> options;  // The compiler options that `emit` takes.
  Emitted (*emit)(const Request& request);
};

// Each plugin defines it.
const Backend& backend();

}  // namespace sol::gpu
