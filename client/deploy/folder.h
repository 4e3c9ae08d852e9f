// A deployed model's files. Each has the model's name, so several models may share a folder.
#pragma once

#include <filesystem>
#include <map>
#include <set>

#include "client/draft_file.h"

namespace sol::deploy {

inline constexpr const char* kDescriptionFormat = "SOL deployed model";

// Nothing changes before finish(). It then replaces what an earlier deployment of that name wrote, and never anything
// else. An example that has been edited since stays as it is.
class Folder {
 public:
  Folder(std::filesystem::path path, const std::string& name);

  client::DraftFile& add(const std::filesystem::path& file, unsigned mode = 0666);
  // Of the files that have been added. The description keeps them as "files".
  std::map<std::string, std::string> checksums() const;
  void finish();

 private:
  std::filesystem::path path_;
  std::string description_;
  std::string edited_;
  std::set<std::string> earlier_;
  std::map<std::string, client::DraftFile> drafts_;
};

}  // namespace sol::deploy
