// The compiler half that all GPU plugins share. A plugin supplies only the last step, from loop IR to its driver's
// code.
#pragma once

#include "plugins/devices/gpu/source.h"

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
  Features (*featuresOf)(const Limits& limits) = nullptr;
};

// Each plugin defines it.
const Backend& backend();

}  // namespace sol::gpu
