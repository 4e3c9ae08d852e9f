#include "client/deploy/folder.h"

#include <fstream>
#include <nlohmann/json.hpp>

#include "sdk/error.h"

namespace sol::deploy {

namespace fs = std::filesystem;

Folder::Folder(fs::path path, const std::string& name)
    : path_(std::move(path)),
      optional_{"lib" + name + ".so", "lib" + name + ".a", "lib" + name + "_runtime.so", name + "_kernels.a"} {
  std::error_code ignored;
  if (fs::exists(path_, ignored) && !fs::is_directory(path_, ignored))
    fail(SOL_INVALID, "{} is not a folder", path_.string());
  const fs::path description = path_ / (name + ".json");
  const auto earlier = fs::is_regular_file(description, ignored)
                           ? nlohmann::json::parse(std::ifstream(description), nullptr, false)
                           : nullptr;
  if (earlier.is_object() && earlier.contains("format") && earlier["format"] == kDescriptionFormat) return;
  std::vector<std::string> files = optional_;
  for (const char* ending : {".json", ".h", ".safetensors", "Config.cmake", "_example.c", "_project"})
    files.push_back(name + ending);
  for (const std::string& file : files) {
    if (fs::exists(path_ / file, ignored) && !fs::is_empty(path_ / file, ignored))
      fail(SOL_INVALID, "{} is there already, and is no part of a deployed model; choose another name or folder",
           (path_ / file).string());
  }
}

client::DraftFile& Folder::add(const fs::path& file, unsigned mode) {
  const fs::path folder = (path_ / file).parent_path();
  if (std::error_code error; fs::create_directories(folder, error), error)
    fail(SOL_INVALID, "cannot make {}: {}", folder.string(), error.message());
  std::erase(optional_, file.string());
  return drafts_.emplace_back(path_ / file, mode);
}

void Folder::finish() {
  for (client::DraftFile& draft : drafts_) draft.finish();
  std::error_code ignored;
  for (const std::string& file : optional_) fs::remove(path_ / file, ignored);
}

}  // namespace sol::deploy
