#include "support/host/installation.h"

#include <dlfcn.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <fstream>
#include <sstream>

#include "sdk/error.h"
#include "support/crypto/digest.h"
#include "support/host/reader.h"

namespace sol {
namespace {

namespace fs = std::filesystem;

// This code is linked into bin/* and lib/*, both one level below the root.
fs::path findRoot() {
  Dl_info self{};
  dladdr(reinterpret_cast<const void*>(&findRoot), &self);
  const bool inLibrary = self.dli_fname != nullptr && std::string_view(self.dli_fname).ends_with(".so");
  return fs::canonical(inLibrary ? self.dli_fname : "/proc/self/exe").parent_path().parent_path();
}

fs::path firstWith(const std::string& file, const std::vector<fs::path>& folders) {
  for (const fs::path& folder : folders) {
    if (std::error_code ignored; fs::exists(folder / file, ignored)) return folder / file;
  }
  fail(SOL_UNAVAILABLE, "no plugin folder has {}", file);
}

}  // namespace

fs::path installationRoot() {
  static const fs::path root = findRoot();
  return root;
}

fs::path programPath(std::string_view name) { return installationRoot() / "bin" / name; }

std::vector<fs::path> pluginFolders(const std::string& path) {
  std::vector<fs::path> folders{installationRoot() / "lib" / "plugins"};
  std::istringstream list(path);
  for (std::string folder; std::getline(list, folder, ':');) {
    if (!folder.empty()) folders.push_back(fs::absolute(folder));
  }
  return folders;
}

std::vector<std::string> passedVariables() {
  std::vector<std::string> variables;
  for (const char* name : {"LD_LIBRARY_PATH", "SSL_CERT_DIR", "SSL_CERT_FILE"}) {
    if (const std::string value = environment(name); !value.empty())
      variables.push_back(fmt::format("{}={}", name, value));
  }
  // Made absolute, because the child has another working folder.
  std::string plugins = "SOL_PLUGIN_PATH=";
  const auto folders = pluginFolders();
  for (size_t i = 1; i < folders.size(); ++i) plugins += folders[i].string() + ":";
  variables.push_back(plugins);
  for (const auto& folder : folders) {
    std::error_code ignored;
    for (const auto& entry : fs::directory_iterator(folder, ignored)) {
      if (entry.path().extension() != ".variables") continue;
      std::ifstream list(entry.path());
      for (std::string name; list >> name;) {
        if (const char* value = std::getenv(name.c_str())) variables.push_back(name + "=" + value);
      }
    }
  }
  return variables;
}

fs::path pluginPath(const std::string& file) { return firstWith(file, pluginFolders()); }

fs::path runtimePath(std::string_view name, const std::vector<fs::path>& folders) {
  return firstWith(fmt::format("sol_runtime_{}.so", name), folders);
}

std::string storePrefix() {
  std::array<char, 256> host{};
  gethostname(host.data(), host.size() - 1);
  return fmt::format("sol-{}-", host.data());
}

fs::path defaultStore() {
  std::error_code error;
  const fs::path asked = fs::absolute(cacheRoot(), error);
  const fs::path folder = error ? asked : fs::weakly_canonical(asked, error);
  if (error) fail(SOL_UNAVAILABLE, "cannot use {} for the cache: {}", cacheRoot().string(), error.message());
  return folder / (storePrefix() + abbreviated(buildId()));
}

std::string localFolder() {
  // Not TMPDIR or XDG_RUNTIME_DIR: both differ between a login and a batch job, which must meet the same daemon.
  std::string folder = fmt::format("/tmp/sol-{}", geteuid());
  if (mkdir(folder.c_str(), 0700) != 0 && errno != EEXIST) failSystem("cannot make " + folder);
  struct stat status{};
  if (lstat(folder.c_str(), &status) != 0) failSystem("cannot inspect " + folder);
  if (!S_ISDIR(status.st_mode) || status.st_uid != geteuid() || (status.st_mode & 077U) != 0) {
    fail(SOL_UNAVAILABLE, "{} must be a folder that only this user can enter", folder);
  }
  return folder;
}

std::string socketFor(const fs::path& store) {
  return fmt::format("{}/{}.sock", localFolder(), digest(store.string()).substr(0, 24));
}

}  // namespace sol
