// A deployed model's files. Each has the model's name, so several models may share a folder.
#pragma once

#include <filesystem>
#include <list>
#include <vector>

#include "client/draft_file.h"

namespace sol::deploy {

inline constexpr const char* kDescriptionFormat = "SOL deployed model";

// Nothing changes before finish(). It then replaces an earlier deployment of that name, and never anything else.
class Folder {
 public:
  Folder(std::filesystem::path path, const std::string& name);

  client::DraftFile& add(const std::filesystem::path& file, unsigned mode = 0666);
  void finish();

 private:
  std::filesystem::path path_;
  std::vector<std::string> optional_;  // The files that not every deployment has.
  std::list<client::DraftFile> drafts_;
};

}  // namespace sol::deploy
