#include "daemon/plugins.h"

#include <algorithm>

#include "sdk/digest.h"
#include "sdk/installation.h"
#include "sdk/schemas/protocol.capnp.h"
#include "sdk/text.h"
#include "sdk/wire.h"

namespace sol::daemon {
namespace {

namespace fs = std::filesystem;

constexpr double kInspectionSeconds = 20;

// A private daemon has nobody to protect from its user. It trusts its own installation as it does its own program, and
// leaves the user's plugins free to write files and to start compilers.
std::shared_ptr<PluginFile> pin(const fs::path& path, const Config& config) {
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

std::shared_ptr<PluginFile> pinRuntime(std::string_view name, const Config& config) {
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

std::vector<Device> readDevices(const Plugin& plugin, capnp::List<wire::Device>::Reader list,
                                const std::shared_ptr<const PluginFile>& runtime) {
  const Decoded<wire::Description> description(plugin.description);
  std::vector<Device> devices;
  for (const auto device : list) {
    devices.push_back({&plugin, description->getRuntime(), device.getUnavailable(),
                       cache::Target{device.getName(), device.getArchitecture(), device.getModel(), 0,
                                     description->getScheduleVersion(), plugin.build, device.getExtensions()},
                       runtime, static_cast<uint32_t>(devices.size()), device.getImageWidth(), device.getImageHeight(),
                       device.getUuid()});
  }
  return devices;
}

}  // namespace

Plugins::Plugins(const Config& config, Workers& workers) : workers_(workers), plugins_(findFiles(config)) {
  workers.forEach(plugins_.size(), [&](size_t i) { inspect(plugins_[i], config, workers); });
  for (Plugin& plugin : plugins_) {
    if (!plugin.device || !plugin.failure.empty()) continue;
    try {
      const Decoded<wire::Description> description(plugin.description);
      const std::shared_ptr<PluginFile> runtime = pinRuntime(viewOf(description->getRuntime()), config);
      if (runtime && description->getUsesDriver()) {
        runtime->usesDriver = true;
        runtime->confined = config.shared;  // No list can name all that drivers need.
      }
      std::vector<Device> devices = readDevices(plugin, description->getDevices(), runtime);
      std::ranges::move(readDevices(plugin, description->getTargets(), nullptr), std::back_inserter(targets_));
      Family& family = families_.emplace_back();
      std::tie(family.plugin, family.runtimeFile, family.usesDriver) =
          std::tuple(&plugin, runtime, description->getUsesDriver());
      family.devices = std::move(devices);
    } catch (...) {
      plugin.failure = currentError().what();
    }
  }
}

const std::vector<Device>& Plugins::devicesOf(const Family& family) const {
  if (!family.usesDriver) return family.devices;
  std::call_once(family.surveyed, [&] {
    std::string failure = "its runtime half is missing";
    try {
      if (family.runtimeFile) {
        const Decoded<wire::Description> survey(
            workers_.runInTurn({.limitSeconds = kInspectionSeconds}, TaskKind::SURVEY, family.runtimeFile.get(), ""));
        family.devices = readDevices(*family.plugin, survey->getDevices(), family.runtimeFile);
        return;
      }
    } catch (const Abandoned&) {
      failure = fmt::format("its driver did not start in {}", secondsText(kInspectionSeconds));
    } catch (...) {
      failure = currentError().what();
    }
    family.devices = {{family.plugin, "", failure, {family.plugin->name}}};
  });
  return family.devices;
}

std::vector<Device> Plugins::devices() const {
  std::vector<Device> all;
  for (const Family& family : families_) std::ranges::copy(devicesOf(family), std::back_inserter(all));
  // The host comes first.
  std::ranges::stable_partition(all, [&](const Device& device) {
    return std::ranges::any_of(families_, [&](const Family& f) { return f.plugin == device.plugin && !f.usesDriver; });
  });
  return all;
}

std::vector<std::string> Plugins::deviceNames() const {
  std::vector<std::string> names;
  for (const Family& family : families_) {
    if (family.usesDriver) {
      names.push_back(family.plugin->name);
      continue;
    }
    for (const Device& device : family.devices) {
      if (device.unavailable.empty()) names.insert(names.end(), {device.target.device, family.plugin->name});
    }
  }
  return names;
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

const Device& Plugins::device(std::string_view asked) const {
  const std::string_view name = asked.substr(0, asked.find(':'));
  const std::string_view architecture = asked.substr(std::min(name.size() + 1, asked.size()));
  std::vector<std::string> architectures;
  for (const Device& target : targets_) {
    if (target.target.device == name && architectures.emplace_back(target.target.architecture) == architecture)
      return target;
  }
  std::vector<std::string> names;
  std::string obstacle;
  bool known = false;
  for (const Family& family : families_) {
    if (family.usesDriver && family.plugin->name != name) {
      names.push_back(family.plugin->name);
      continue;
    }
    for (const Device& device : devicesOf(family)) {
      names.push_back(device.target.device);
      if (device.target.device != name && family.plugin->name != name) continue;
      known = true;
      if (!device.unavailable.empty()) {
        obstacle = device.unavailable;
      } else if (architectures.emplace_back(device.target.architecture) == architecture || architecture.empty()) {
        return device;
      }
    }
  }
  if (known && architecture.empty()) fail(SOL_UNAVAILABLE, "the device \"{}\" cannot run: {}", name, obstacle);
  if (known) {
    fail(SOL_UNAVAILABLE,
         "{} \"{}\"{}; it can compile for: {}. It looks for devices once, with the environment that it was started in, "
         "and "
         "again after `solctl stop`",
         wire::NO_SUCH_DEVICE->cStr(), clipped(asked, 96), obstacle.empty() ? "" : " (" + obstacle + ")",
         fmt::join(architectures, ", "));
  }
  for (const Plugin& plugin : plugins_) {
    if (plugin.device && !plugin.failure.empty()) names.push_back(fmt::format("{} ({})", plugin.name, plugin.failure));
  }
  fail(SOL_UNAVAILABLE, "there is no device \"{}\"; there are: {}", clipped(name, 64), fmt::join(names, ", "));
}

}  // namespace sol::daemon
