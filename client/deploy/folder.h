// The output folder of a deployment. Each file's name has the model's name, so several models may share a folder.
#pragma once

#include <filesystem>
#include <map>
#include <set>

#include "support/os/draft_file.h"

namespace sol::deploy {

inline constexpr const char* kDescriptionFormat = "SOL deployed model";

// Nothing changes before finish(). It then replaces what an earlier deployment of that name wrote, and never anything
// else. An example file that the user has edited is kept.
class Folder {
 public:
  Folder(std::filesystem::path path, const std::string& name);

  DraftFile& add(const std::filesystem::path& file, unsigned mode = 0666);
  // The checksums of the files that have been added. The description stores them as "files".
  std::map<std::string, std::string> checksums() const;
  void finish();

 private:
  std::filesystem::path path_;
  std::string description_;
  std::string edited_;
  std::set<std::string> earlier_;
  std::map<std::string, DraftFile> drafts_;
};

}  // namespace sol::deploy
