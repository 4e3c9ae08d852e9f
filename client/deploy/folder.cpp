#include "client/deploy/folder.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <utility>

#include "sdk/error.h"
#include "support/crypto/checksum.h"

namespace sol::deploy {
namespace {

namespace fs = std::filesystem;

std::string checksumOf(const fs::path& file) {
  std::ifstream stream(file, std::ios::binary);
  std::string piece(size_t{1} << 20, '\0');
  std::string sum;
  while (stream.read(piece.data(), std::ssize(piece)).gcount() > 0)
    sum = checksum(sum.append(checksum({piece.data(), static_cast<size_t>(stream.gcount())})));
  return sum;
}

nlohmann::json descriptionIn(const fs::path& file) {
  std::error_code ignored;
  if (!fs::is_regular_file(file, ignored)) return nullptr;
  nlohmann::json found = nlohmann::json::parse(std::ifstream(file), nullptr, false);
  return found.is_object() && found["format"] == kDescriptionFormat && found["files"].is_object() ? found : nullptr;
}

}  // namespace

Folder::Folder(fs::path path, const std::string& name) : path_(std::move(path)), description_(name + ".json") {
  std::error_code ignored;
  if (fs::exists(path_, ignored) && !fs::is_directory(path_, ignored))
    fail(SOL_INVALID, "{} is not a folder", path_.string());
  const auto isThere = [&](const std::string& file) {
    return fs::exists(path_ / file, ignored) && !fs::is_empty(path_ / file, ignored);
  };
  nlohmann::json earlier = descriptionIn(path_ / description_);
  const bool again = !earlier.is_null();
  const bool hasProject = earlier.contains("project");  // Its build installs the libraries.
  std::set<std::string> files{"lib" + name + ".so", "lib" + name + ".a", "lib" + name + "_runtime.so"};
  if (hasProject) earlier_ = std::exchange(files, {});
  for (const char* ending : {".h", ".safetensors", "Config.cmake", "_example.c", "_kernels.a", "_notices.txt"})
    files.insert(name + ending);
  if (!again) files.insert({description_, name + "_project"});
  for (const auto& [file, sum] : earlier["files"].items()) {
    if (file.starts_with(name + "_project/") && file.find("..") == std::string::npos) files.insert(file);
  }
  for (int i = 1; isThere(fmt::format("{}_kernels.{}.a", name, i)); ++i)
    files.insert(fmt::format("{}_kernels.{}.a", name, i));
  for (const std::string& file : files) {
    if (!isThere(file)) continue;
    if (!earlier["files"].contains(file)) {
      fail(SOL_INVALID, "{} is there already, and is no part of a deployed model; choose another name or folder",
           (path_ / file).string());
    }
    if (earlier["files"][file] == checksumOf(path_ / file)) {
      earlier_.insert(file);
    } else if (file == name + "_example.c") {
      edited_ = file;
    } else {
      fail(SOL_INVALID, "{} has changed since it was deployed; move it away, or choose another name or folder",
           (path_ / file).string());
    }
  }
}

DraftFile& Folder::add(const fs::path& file, unsigned mode) {
  const fs::path folder = (path_ / file).parent_path();
  if (std::error_code error; fs::create_directories(folder, error), error)
    fail(SOL_INVALID, "cannot make {}: {}", folder.string(), error.message());
  earlier_.erase(file);
  return drafts_.try_emplace(file, path_ / file, mode).first->second;
}

std::map<std::string, std::string> Folder::checksums() const {
  std::map<std::string, std::string> sums;
  for (const auto& [file, draft] : drafts_) sums[file] = checksumOf(draft.draft());
  return sums;
}

void Folder::finish() {
  for (auto& [file, draft] : drafts_) {
    if (file != edited_ && file != description_) draft.finish();
  }
  drafts_.at(description_).finish();
  std::error_code ignored;
  for (const std::string& file : earlier_) fs::remove(path_ / file, ignored);
}

}  // namespace sol::deploy
