#include "daemon/plugins.h"

#include <algorithm>

#include "sdk/digest.h"
#include "sdk/installation.h"
#include "sdk/wire.h"

namespace sol::daemon {
namespace {

std::vector<Plugin> findFiles() {
  std::vector<Plugin> found;
  for (const std::filesystem::path& folder : pluginFolders()) {
    std::error_code ignored;
    std::vector<std::filesystem::path> files(std::filesystem::directory_iterator(folder, ignored), {});
    std::ranges::sort(files);
    for (const std::filesystem::path& file : files) {
      const std::string stem = file.stem();
      const bool device = stem.starts_with("sol_device_");
      if (file.extension() != ".so" || (!device && !stem.starts_with("sol_framework_"))) continue;
      found.push_back({file, device, stem.substr(stem.find('_', 4) + 1)});
    }
  }
  return found;
}

void inspect(Plugin& plugin, Workers& workers) {
  try {
    const Decoded<wire::Inspection> found(
        workers.run(plugin.device ? TaskKind::INSPECT_DEVICE : TaskKind::INSPECT_FRAMEWORK, plugin.path, ""));
    plugin.name = found->getName();
    plugin.version = found->getVersion();
    plugin.build = digest(std::string(buildId()) + found->getBuildId().cStr());
    plugin.description = viewOf(found->getDescription());
  } catch (...) {
    plugin.failure = currentError().what();
  }
}

}  // namespace

Plugins::Plugins(Workers& parsers, Workers& compilers) : plugins_(findFiles()) {
  compilers.forEach(plugins_.size(), [&](size_t i) { inspect(plugins_[i], plugins_[i].device ? compilers : parsers); });
  for (Plugin& plugin : plugins_) {
    if (!plugin.device || !plugin.failure.empty()) continue;
    try {
      const Decoded<wire::Description> description(plugin.description);
      for (const auto device : description->getDevices()) {
        devices_.push_back({&plugin, description->getRuntime(), device.getUnavailable(),
                            cache::Target{device.getName(), device.getArchitecture(), device.getModel(), 0,
                                          description->getScheduleVersion(), plugin.build}});
      }
    } catch (...) {
      plugin.failure = currentError().what();
    }
  }
}

const Plugin& Plugins::framework(std::string_view name) const {
  std::vector<std::string> names;
  for (const Plugin& plugin : plugins_) {
    if (plugin.device) continue;
    if (plugin.name == name && plugin.failure.empty()) return plugin;
    names.push_back(plugin.failure.empty() ? plugin.name : fmt::format("{} ({})", plugin.name, plugin.failure));
  }
  fail(SOL_UNAVAILABLE, "no plugin reads the framework \"{}\"; there are: {}", name, fmt::join(names, ", "));
}

const Device& Plugins::device(std::string_view name) const {
  std::vector<std::string> names;
  for (const Device& device : devices_) {
    if (device.target.device == name || device.plugin->name == name) {
      if (device.unavailable.empty()) return device;
      fail(SOL_UNAVAILABLE, "the device \"{}\" cannot run: {}", name, device.unavailable);
    }
    names.push_back(device.target.device);
  }
  for (const Plugin& plugin : plugins_) {
    if (plugin.device && !plugin.failure.empty()) names.push_back(fmt::format("{} ({})", plugin.name, plugin.failure));
  }
  fail(SOL_UNAVAILABLE, "there is no device \"{}\"; there are: {}", name, fmt::join(names, ", "));
}

}  // namespace sol::daemon
