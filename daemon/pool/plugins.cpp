#include "daemon/pool/plugins.h"

#include "sdk/wire.h"
#include "support/crypto/digest.h"
#include "support/host/installation.h"
#include "support/text/text.h"

namespace sol::daemon {
namespace {

namespace fs = std::filesystem;

constexpr double kInspectionSeconds = 20;
constexpr size_t kLongestRemoteText = 256;

bool isInstalled(const fs::path& path) { return path.parent_path() == pluginFolders().front(); }

// A private daemon has nobody to protect from its user. It trusts its own installation as it does its own program, and
// leaves the user's plugins free to write files and to start compilers.
std::shared_ptr<PluginFile> pin(const fs::path& path, const Config& config) {
  const bool installed = isInstalled(path);
  for (const fs::path& each : {path.parent_path(), path}) {
    const std::string exposure = installed && !config.shared ? "" : exposureOf(each);
    if (!exposure.empty()) fail(SOL_INVALID, "it is not loaded, because {}", exposure);
  }
  auto file = std::make_shared<PluginFile>(path);
  file->confined = installed || config.shared;
  return file;
}

std::shared_ptr<PluginFile> pinRuntime(std::string_view name, const Config& config, const Plugins::Folders& folders) {
  fs::path path;
  try {
    path = runtimePath(name, folders);
  } catch (const Error&) {  // Compiling does not need the runtime half.
    return nullptr;
  }
  return pin(path, config);
}

std::vector<Plugin> findFiles(const Plugins::Folders& folders) {
  std::vector<Plugin> found;
  for (const fs::path& folder : folders) {
    std::error_code error;
    std::vector<fs::path> files(fs::directory_iterator(folder, error), {});
    if (error == std::errc::permission_denied)
      found.push_back({.path = folder,
                       .device = false,
                       .name = folder.filename(),
                       .failure = "cannot read the folder: " + error.message()});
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
  if (!plugin.failure.empty()) return;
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
                       runtime, static_cast<uint32_t>(devices.size()), device.getTextureWidth(),
                       device.getTextureHeight(), device.getUuid()});
  }
  return devices;
}

}  // namespace

Plugins::Plugins(const Config& config, Workers& workers, const std::string& path) : workers_(workers) {
  Folders folders = pluginFolders(path);
  folders.insert(folders.end(), config.pluginPath.begin(), config.pluginPath.end());
  plugins_ = findFiles(folders);
  workers.forEach(plugins_.size(), [&](size_t i) { inspect(plugins_[i], config, workers); });
  for (Plugin& plugin : plugins_) {
    try {
      if (plugin.device && plugin.failure.empty()) addFamily(plugin, config, folders);
    } catch (...) {
      plugin.failure = currentError().what();
    }
  }
}

void Plugins::addFamily(Plugin& plugin, const Config& config, const Folders& folders) {
  const Decoded<wire::Description> description(plugin.description);
  const std::shared_ptr<PluginFile> runtime = pinRuntime(viewOf(description->getRuntime()), config, folders);
  if (runtime && description->getUsesDriver()) {
    runtime->usesDriver = true;
    runtime->confined = config.shared;  // No allowlist covers all that drivers need.
  }
  if (runtime && !isInstalled(runtime->path))
    workers_.run({.limitSeconds = kInspectionSeconds}, TaskKind::INSPECT_RUNTIME, runtime.get(), "");
  std::vector<Device> devices = readDevices(plugin, description->getDevices(), runtime);
  for (Device& target : readDevices(plugin, description->getTargets(), nullptr)) {
    // A device that can run a target's code times it, and shares its tuning records.
    for (unsigned i = 0; i < devices.size() && !target.runtimeFile; ++i) {
      if (std::ranges::count(vectorOf<std::string>(description->getDevices()[i].getRuns()),
                             target.target.architecture) > 0)
        std::tie(target.runtimeFile, target.target.model, target.index) = std::tie(runtime, devices[i].target.model, i);
    }
    targets_.push_back(std::move(target));
  }
  Family& family = families_.emplace_back(&plugin, runtime, description->getUsesDriver());
  family.devices = std::move(devices);
}

const std::vector<Device>& Plugins::devicesOf(const Family& family) const {
  if (!family.usesDriver) return family.devices;
  std::call_once(family.surveyed, [&] {
    std::string failure = "its runtime half is missing";
    try {
      if (family.runtimeFile) {
        const Decoded<wire::Description> survey(
            workers_.runInSlot({.limitSeconds = kInspectionSeconds}, TaskKind::SURVEY, family.runtimeFile.get(), ""));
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
  for (const Device& target : targets_) {
    const std::string& name = target.target.device;
    if (name != target.plugin->name && !target.runtimeFile && std::ranges::count(names, name) == 0)
      names.push_back(name);
  }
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
      } else if (device.target.architecture == architecture || architecture.empty()) {
        return device;
      } else if (std::ranges::count(architectures, device.target.architecture) == 0) {
        architectures.push_back(device.target.architecture);
      }
    }
  }
  if (known && architecture.empty()) fail(SOL_UNAVAILABLE, "the device \"{}\" cannot run: {}", name, obstacle);
  if (known || !architectures.empty()) {
    fail(SOL_UNAVAILABLE,
         "{} \"{}\"{}; it can compile for: {}. It looks for devices once, with the environment that it was started in, "
         "and again after `solctl plugins reload` or `solctl stop`",
         wire::NO_SUCH_DEVICE->cStr(), clipped(asked, 96), obstacle.empty() ? "" : " (" + obstacle + ")",
         fmt::join(architectures, ", "));
  }
  for (const Plugin& plugin : plugins_) {
    if (plugin.device && !plugin.failure.empty()) names.push_back(fmt::format("{} ({})", plugin.name, plugin.failure));
  }
  fail(SOL_UNAVAILABLE, "there is no device \"{}\"; there are: {}", clipped(name, 64), fmt::join(names, ", "));
}

Device Plugins::device(wire::CompileOptions::Reader options, cache::User user) const {
  const std::string asked = options.getDevice();
  if (!options.hasRemote()) return device(asked);
  const auto remote = options.getRemote();
  for (const std::string_view text :
       {std::string_view(asked), viewOf(remote.getModel()), viewOf(remote.getExtensions())}) {
    if (text.size() > kLongestRemoteText || printable(text) != text)
      fail(SOL_INVALID, "a remote device is described in lines of at most {} bytes", kLongestRemoteText);
  }
  const std::string name = asked.substr(0, asked.find(':'));
  const auto family = std::ranges::find_if(families_, [&](const Family& each) {
    return each.plugin->name == name || std::ranges::any_of(targets_, [&](const Device& target) {
             return target.plugin == each.plugin && target.target.device == name;
           });
  });
  if (family == families_.end() || name == asked)
    fail(SOL_UNAVAILABLE, "no plugin compiles for the remote device \"{}\"", asked);
  const Decoded<wire::Description> description(family->plugin->description);
  // No local device's model has this prefix, so a client's timings only affect its own user's records.
  const std::string model =
      fmt::format("remote of {}: {}", user == cache::kOwner ? "the owner" : fmt::format("user {}", user),
                  viewOf(remote.getModel()));
  return {.plugin = family->plugin,
          .runtime = description->getRuntime(),
          .target = {name, asked.substr(name.size() + 1), model, 0, description->getScheduleVersion(),
                     family->plugin->build, remote.getExtensions()},
          .textureWidth = remote.getTextureWidth(),
          .textureHeight = remote.getTextureHeight(),
          .remote = true};
}

LatestPlugins::LatestPlugins(const Config& config, Workers& workers) : config_(config), workers_(workers) {
  reload(environment("SOL_PLUGIN_PATH"));
}

std::shared_ptr<const Plugins> LatestPlugins::get() const {
  const std::scoped_lock lock(mutex_);
  return plugins_;
}

void LatestPlugins::reload(const std::string& path) {
  if (!path.empty()) path_ = path;
  auto found = std::make_shared<const Plugins>(config_, workers_, path_);
  const std::scoped_lock lock(mutex_);
  plugins_.swap(found);
}

}  // namespace sol::daemon
