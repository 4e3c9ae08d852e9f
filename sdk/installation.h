// Where this build's files are, and where its daemon keeps its own.
#pragma once

#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace sol {

std::string_view version();

// A hash of the sources that this build was made from.
std::string_view buildId();

// An environment variable; empty if it is not set.
std::string environment(const char* name);

// One of this build's executables.
std::filesystem::path programPath(std::string_view name);

// This build's plugin folder, then those in SOL_PLUGIN_PATH.
std::vector<std::filesystem::path> pluginFolders();

// The runtime half of a device plugin.
std::filesystem::path runtimePath(std::string_view name);

// What all of this host's store folders start with; the rest names the build.
std::string storePrefix();

// The folder of this build's private daemon on this host, under SOL_CWD or the user's cache folder.
std::filesystem::path defaultStore();

// The socket of the daemon for that store, in a local folder that only this user can enter.
std::string socketFor(const std::filesystem::path& store);

}  // namespace sol
