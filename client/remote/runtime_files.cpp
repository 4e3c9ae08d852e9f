#include "client/remote/runtime_files.h"

#include <fcntl.h>

#include "runtime/host/processor.h"
#include "sdk/error.h"
#include "support/host/installation.h"
#include "support/os/descriptor.h"

namespace sol::client {

namespace fs = std::filesystem;

fs::path runtimeFolder() { return installationRoot() / "lib" / "runtime"; }

std::optional<fs::path> runtimeFileFor(const std::string& system, const std::string& name) {
  fs::path path = runtimeFolder() / system / name;
  std::error_code ignored;
  return fs::exists(path, ignored) ? std::optional(std::move(path)) : std::nullopt;
}

std::optional<fs::path> runtimeHalf(const std::string& system, const std::string& runtime) {
  return system == SOL_SYSTEM ? runtimePath(runtime)
                              : runtimeFileFor(system, fmt::format("sol_runtime_{}.so", runtime));
}

std::string contentsOf(const fs::path& file) {
  const Descriptor source(open(file.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  if (!source) failSystem("cannot read " + file.string());
  if (!fs::is_regular_file(file)) fail(SOL_INVALID, "cannot read {}: it is not a plain file", file.string());
  return readWhole(source);
}

bool isProcessor(std::string_view device) {
  const std::string_view family = device.substr(0, device.find(':'));
  return family == "cpu" || family == "x86" || family == "arm64";
}

}  // namespace sol::client
