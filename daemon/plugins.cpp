#include "daemon/plugins.h"

#include <algorithm>

#include "sdk/digest.h"
#include "sdk/installation.h"
#include "sdk/text.h"
#include "sdk/wire.h"

namespace sol::daemon {
namespace {

namespace fs = std::filesystem;

constexpr double kInspectionSeconds = 20;

// A private daemon has nobody to protect from its user. It trusts its own installation as it does its own program, and
// leaves the user's plugins free to write files and to start compilers.
std::shared_ptr<const PluginFile> pin(const fs::path& path, const Config& config) {
  const bool installed = path.parent_path() == pluginFolders().front();
  for (const fs::path& each : {path.parent_path(), path}) {
    const std::string exposure = installed && !config.shared ? "" : exposureOf(each);
    if (!exposure.empty()) fail(SOL_INVALID, "it is not loaded, because {}", exposure);
  }
  auto file = std::make_shared<PluginFile>(path);
  file->confined = installed || config.shared;
  return file;
}

std::vector<fs::path> foldersOf(const Config& config) {
  std::vector<fs::path> folders = pluginFolders();
  folders.insert(folders.end(), config.pluginPath.begin(), config.pluginPath.end());
  return folders;
}

std::shared_ptr<const PluginFile> pinRuntime(std::string_view name, const Config& config) {
  fs::path path;
  try {
    path = runtimePath(name, foldersOf(config));
  } catch (const Error&) {  // Compiling needs none.
    return nullptr;
  }
  return pin(path, config);
}

std::vector<Plugin> findFiles(const Config& config) {
  std::vector<Plugin> found;
  for (const fs::path& folder : foldersOf(config)) {
    std::error_code ignored;
    std::vector<fs::path> files(fs::directory_iterator(folder, ignored), {});
    std::ranges::sort(files);
    for (const fs::path& file : files) {
      const std::string stem = file.stem();
      const bool device = stem.starts_with("sol_device_");
      if (file.extension() != ".so" || (!device && !stem.starts_with("sol_framework_"))) continue;
      found.push_back({file, device, stem.substr(stem.find('_', 4) + 1)});
    }
  }
  return found;
}

void inspect(Plugin& plugin, const Config& config, Workers& workers) {
  try {
    plugin.file = pin(plugin.path, config);
    const TaskKind kind = plugin.device ? TaskKind::INSPECT_DEVICE : TaskKind::INSPECT_FRAMEWORK;
    const Decoded<wire::Inspection> found(
        workers.run({.limitSeconds = kInspectionSeconds}, kind, plugin.file.get(), ""));
    plugin.name = found->getName();
    plugin.version = found->getVersion();
    plugin.build = digest(std::string(buildId()) + found->getBuildId().cStr());
    plugin.description = viewOf(found->getDescription());
  } catch (const Abandoned&) {
    plugin.failure = fmt::format("it did not load in {}", secondsText(kInspectionSeconds));
  } catch (...) {
    plugin.failure = currentError().what();
  }
}

}  // namespace

Plugins::Plugins(const Config& config, Workers& workers) : plugins_(findFiles(config)) {
  workers.forEach(plugins_.size(), [&](size_t i) { inspect(plugins_[i], config, workers); });
  for (Plugin& plugin : plugins_) {
    if (!plugin.device || !plugin.failure.empty()) continue;
    try {
      const Decoded<wire::Description> description(plugin.description);
      const auto runtime = pinRuntime(viewOf(description->getRuntime()), config);
      for (const auto device : description->getDevices()) {
        devices_.push_back({&plugin, description->getRuntime(), device.getUnavailable(),
                            cache::Target{device.getName(), device.getArchitecture(), device.getModel(), 0,
                                          description->getScheduleVersion(), plugin.build, device.getExtensions()},
                            runtime});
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
  fail(SOL_UNAVAILABLE, "no plugin reads the framework \"{}\"; there are: {}", clipped(name, 64),
       fmt::join(names, ", "));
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
  fail(SOL_UNAVAILABLE, "there is no device \"{}\"; there are: {}", clipped(name, 64), fmt::join(names, ", "));
}

}  // namespace sol::daemon
