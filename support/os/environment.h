// The user's variables and folders.
#pragma once

#include <filesystem>
#include <string>

namespace sol {

// An environment variable; empty if it is not set.
std::string environment(const char* name);

// The folder of this user's stores. Fails for a user without a home.
std::filesystem::path cacheRoot();

// Where the config file of the user's own daemons would be. Empty for a user without a home.
std::filesystem::path userConfig();

}  // namespace sol
