#include "daemon/config/trust.h"

#include <fcntl.h>
#include <grp.h>
#include <pwd.h>
#include <sys/stat.h>
#include <sys/xattr.h>
#include <unistd.h>

#include "sdk/error.h"

namespace sol::daemon {
namespace {

namespace fs = std::filesystem;

constexpr int kMostLinks = 40;

// Whether the file's group contains only its owner. Many systems give each user such a group, with write access.
bool isOwnersAlone(const fs::path& path, const struct stat& status) {
  const passwd* owner = getpwuid(status.st_uid);
  const group* members = getgrgid(status.st_gid);
  return owner != nullptr && members != nullptr && std::string_view(owner->pw_name) == members->gr_name &&
         members->gr_mem[0] == nullptr && lgetxattr(path.c_str(), "system.posix_acl_access", nullptr, 0) <= 0;
}

// Follows links by hand, because each folder that holds one counts too.
std::string walk(const fs::path& path, int links) {
  fs::path here;
  for (auto part = path.begin(); part != path.end(); ++part) {
    here = (here / *part).lexically_normal();
    struct stat status{};
    if (lstat(here.c_str(), &status) != 0) return "";
    if (status.st_uid != 0 && status.st_uid != geteuid()) {
      return fmt::format("{} belongs to user {}", here.string(), status.st_uid);
    }
    if (S_ISLNK(status.st_mode)) {
      fs::path rest = here.parent_path() / fs::read_symlink(here);
      while (++part != path.end()) rest /= *part;
      return links < kMostLinks ? walk(rest, links + 1) : "it leads through too many links";
    }
    // In a sticky folder such as /tmp, others can add files but cannot replace ours.
    const bool passedThrough = std::next(part) != path.end() && !std::next(part)->empty();
    if (passedThrough && (status.st_mode & S_ISVTX) != 0) continue;
    if ((status.st_mode & S_IWOTH) != 0 || ((status.st_mode & S_IWGRP) != 0 && !isOwnersAlone(here, status))) {
      return fmt::format("other users can write to {}", here.string());
    }
  }
  return "";
}

}  // namespace

std::string exposureOf(const fs::path& path) { return walk(fs::absolute(path), 0); }

PinnedFile::PinnedFile(const fs::path& path) : path(path), file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK)) {
  if (!file) failSystem("cannot open " + path.string());
}

bool PinnedFile::isStillAtPath() const {
  struct stat ours{};
  struct stat there{};
  return fstat(file.get(), &ours) == 0 && stat(path.c_str(), &there) == 0 && ours.st_dev == there.st_dev &&
         ours.st_ino == there.st_ino;
}

}  // namespace sol::daemon
