#pragma once

#include <list>
#include <mutex>
#include <string>
#include <vector>

#include "cache/store/key.h"
#include "daemon/pool/workers.h"
#include "sdk/schemas/protocol.capnp.h"

namespace sol::daemon {

struct Plugin {
  std::string path;
  bool device;
  std::string name;
  std::string version;
  std::string build;        // A hash of the plugin's build and the core's.
  std::string description;  // A device plugin's Description.
  std::string failure;      // Why it did not load.
  std::shared_ptr<const PluginFile> file;
};

struct Device {
  const Plugin* plugin;
  std::string runtime;
  std::string unavailable;
  cache::Target target;                           // Without the thread count.
  std::shared_ptr<const PluginFile> runtimeFile;  // Null if it is missing, or for a target that no device runs.
  uint32_t index = 0;
  uint16_t textureWidth = 0;
  uint16_t textureHeight = 0;
  std::string uuid;
  bool remote = false;
};

// A snapshot of the plugin folders. Workers inspect the plugins; the daemon itself loads none. A plugin that another
// user could have written is listed as a failure.
class Plugins {
 public:
  using Folders = std::vector<std::filesystem::path>;

  // `path` takes the place of SOL_PLUGIN_PATH.
  Plugins(const Config& config, Workers& workers, const std::string& path);
  Plugins(const Plugins&) = delete;
  Plugins& operator=(const Plugins&) = delete;

  const std::vector<Plugin>& all() const { return plugins_; }
  // It starts every driver, which takes long the first time.
  std::vector<Device> devices() const;
  // The names that a request may ask for, without starting a driver.
  std::vector<std::string> deviceNames() const;
  // The architectures that can be compiled for without the device being present.
  const std::vector<Device>& targets() const { return targets_; }

  // Both fail with a list of the available names. A device is found by its own name or by its plugin's, and
  // ":architecture" may follow.
  const Plugin& framework(std::string_view name) const;
  const Device& device(std::string_view name) const;
  // The device that the options name, which may be the user's remote one.
  Device device(wire::CompileOptions::Reader options, cache::User user) const;

 private:
  // One plugin's devices.
  struct Family {
    const Plugin* plugin;
    std::shared_ptr<const PluginFile> runtimeFile;
    bool usesDriver;
    mutable std::once_flag surveyed;
    mutable std::vector<Device> devices;
  };

  void addFamily(Plugin& plugin, const Config& config, const Folders& folders);
  const std::vector<Device>& devicesOf(const Family& family) const;

  Workers& workers_;
  std::vector<Plugin> plugins_;
  std::list<Family> families_;
  std::vector<Device> targets_;
};

// The current Plugins. A job keeps its snapshot across a reload, so its keys name the code that it ran.
class LatestPlugins {
 public:
  LatestPlugins(const Config& config, Workers& workers);

  std::shared_ptr<const Plugins> get() const;
  // One caller at a time. An empty `path` keeps the one before.
  void reload(const std::string& path);

 private:
  const Config& config_;
  Workers& workers_;
  std::string path_;
  mutable std::mutex mutex_;
  std::shared_ptr<const Plugins> plugins_;
};

}  // namespace sol::daemon
