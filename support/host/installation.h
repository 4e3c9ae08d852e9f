// Where this build's files are, and where its daemon keeps its own.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

#include "support/os/environment.h"

namespace sol {

// The system daemon's paths. The admin socket has its own folder, so that a container can be given only the other.
inline constexpr const char* kSystemSocket = "/run/sol/sold.sock";
inline constexpr const char* kSystemAdminSocket = "/run/sol-admin/sold.sock";
inline constexpr const char* kSystemStore = "/var/cache/sol";
inline constexpr const char* kSystemConfig = "/etc/sol/sold.toml";

std::string_view version();

// A hash of the sources that this build was made from.
std::string_view buildId();

// The folder that has bin, include and lib.
std::filesystem::path installationRoot();

// One of this build's executables.
std::filesystem::path programPath(std::string_view name);

// This build's plugin folder, then those in the colon-separated `path`.
std::vector<std::filesystem::path> pluginFolders(const std::string& path = environment("SOL_PLUGIN_PATH"));

// The few environment variables that the daemon and its workers get, as NAME=value. A plugin can add to them by listing
// names in a *.variables file in its folder.
std::vector<std::string> passedVariables();

// The runtime half of a device plugin.
std::filesystem::path runtimePath(std::string_view name,
                                  const std::vector<std::filesystem::path>& folders = pluginFolders());

// The common prefix of this host's store folders. The rest of a folder's name identifies the build.
std::string storePrefix();

// The folder of this build's private daemon on this host, under SOL_CWD or the user's cache folder.
std::filesystem::path defaultStore();

// A folder on this machine that only this user can enter.
std::string localFolder();

// The socket of the private daemon for `store`. It is inside localFolder().
std::string socketFor(const std::filesystem::path& store);

}  // namespace sol
