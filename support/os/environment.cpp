#include "support/os/environment.h"

#include <pwd.h>
#include <unistd.h>

#include "sdk/error.h"

namespace sol {
namespace {

namespace fs = std::filesystem;

// SOL's part of an XDG base folder. Empty for a user without a home.
fs::path baseFolder(const char* variable, const char* inHome) {
  if (const std::string folder = environment(variable); folder.starts_with('/')) return fs::path(folder) / "sol";
  std::string home = environment("HOME");
  if (const passwd* user = home.empty() ? getpwuid(geteuid()) : nullptr) home = user->pw_dir;
  return home.empty() ? fs::path() : fs::path(home) / inHome / "sol";
}

}  // namespace

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

fs::path cacheRoot() {
  if (std::string folder = environment("SOL_CWD"); !folder.empty()) return folder;
  fs::path folder = baseFolder("XDG_CACHE_HOME", ".cache");
  if (folder.empty()) fail(SOL_UNAVAILABLE, "no folder for the cache: set SOL_CWD, XDG_CACHE_HOME or HOME");
  return folder;
}

fs::path userConfig() {
  const fs::path folder = baseFolder("XDG_CONFIG_HOME", ".config");
  return folder.empty() ? folder : folder / "sold.toml";
}

}  // namespace sol
