#pragma once

#include <list>
#include <mutex>
#include <string>
#include <vector>

#include "cache/key.h"
#include "daemon/workers.h"

namespace sol::daemon {

struct Plugin {
  std::string path;
  bool device;
  std::string name;
  std::string version;
  std::string build;        // Of the plugin and of the core.
  std::string description;  // A device plugin's Description.
  std::string failure;      // Why it did not load.
  std::shared_ptr<const PluginFile> file;
};

struct Device {
  const Plugin* plugin;
  std::string runtime;
  std::string unavailable;
  cache::Target target;                           // Without the thread count.
  std::shared_ptr<const PluginFile> runtimeFile;  // Null if it is missing, or if the device is only a name.
  uint32_t index = 0;
  uint16_t imageWidth = 0;
  uint16_t imageHeight = 0;
  std::string uuid;
};

// What the plugin folders held when the daemon started. Workers look inside them; the daemon loads none. A plugin that
// another user could have written is listed as a failure.
class Plugins {
 public:
  Plugins(const Config& config, Workers& workers);
  Plugins(const Plugins&) = delete;
  Plugins& operator=(const Plugins&) = delete;

  const std::vector<Plugin>& all() const { return plugins_; }
  // It starts every driver, which takes long the first time.
  std::vector<Device> devices() const;
  // The names that a request may ask for, without starting a driver.
  std::vector<std::string> deviceNames() const;
  // Those that can be compiled for without being there.
  const std::vector<Device>& targets() const { return targets_; }

  // Both fail with a list of what there is. A device is found by its own name or by its plugin's, and
  // ":architecture" may follow.
  const Plugin& framework(std::string_view name) const;
  const Device& device(std::string_view name) const;

 private:
  // One plugin's devices.
  struct Family {
    const Plugin* plugin;
    std::shared_ptr<const PluginFile> runtimeFile;
    bool usesDriver;
    mutable std::once_flag surveyed;
    mutable std::vector<Device> devices;
  };

  const std::vector<Device>& devicesOf(const Family& family) const;

  Workers& workers_;
  std::vector<Plugin> plugins_;
  std::list<Family> families_;
  std::vector<Device> targets_;
};

}  // namespace sol::daemon
