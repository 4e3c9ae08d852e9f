#pragma once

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
  std::shared_ptr<const PluginFile> runtimeFile;  // Null if it is missing.
};

// What the plugin folders held when the daemon started. Workers look inside them; the daemon loads none. A plugin that
// another user could have written is listed as a failure.
class Plugins {
 public:
  Plugins(const Config& config, Workers& workers);
  Plugins(const Plugins&) = delete;
  Plugins& operator=(const Plugins&) = delete;

  const std::vector<Plugin>& all() const { return plugins_; }
  const std::vector<Device>& devices() const { return devices_; }

  // Both fail with a list of what there is. A device is found by its own name or by its plugin's.
  const Plugin& framework(std::string_view name) const;
  const Device& device(std::string_view name) const;

 private:
  std::vector<Plugin> plugins_;
  std::vector<Device> devices_;
};

}  // namespace sol::daemon
