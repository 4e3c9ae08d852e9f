#include "plugins/devices/gpu/runtime/driver_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <map>
#include <mutex>

#include "sdk/error.h"
#include "support/crypto/checksum.h"
#include "support/os/descriptor.h"
#include "support/os/environment.h"

namespace sol::gpu {
namespace {

namespace fs = std::filesystem;

constexpr uintmax_t kMostBytes = uintmax_t{512} << 20U;

fs::path folderPath() { return cacheRoot() / fmt::format("drivers-{}", geteuid()); }

Descriptor openFolder() try {
  std::error_code ignored;
  fs::create_directories(cacheRoot(), ignored);
  mkdir(folderPath().c_str(), 0700);
  Descriptor folder(open(folderPath().c_str(), O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC));
  struct stat status{};
  if (fstat(folder.get(), &status) != 0 || status.st_uid != geteuid() || (status.st_mode & 077U) != 0) return {};
  return folder;
} catch (const Error&) {  // A user may have no home.
  return {};
}

void trim(const Descriptor& folder) {
  std::error_code error;
  std::multimap<fs::file_time_type, std::pair<fs::path, uintmax_t>, std::greater<>> newestFirst;
  for (const auto& entry : fs::directory_iterator(folderPath(), error)) {
    const uintmax_t bytes = entry.file_size(error);
    if (!error) newestFirst.insert({entry.last_write_time(error), {entry.path().filename(), bytes}});
  }
  uintmax_t total = 0;
  for (const auto& [time, file] : newestFirst) {
    total += file.second;
    if (total > kMostBytes) unlinkat(folder.get(), file.first.c_str(), 0);
  }
}

}  // namespace

// A file starts with the checksum of the rest, because drivers trust what they are given.
std::string recall(std::string_view key) {
  const Descriptor file(openat(openFolder().get(), checksum(key).c_str(), O_RDONLY | O_NOFOLLOW | O_CLOEXEC));
  const std::string whole = file ? readWhole(file) : "";
  if (whole.size() < kChecksumDigits || !whole.starts_with(checksum(whole.substr(kChecksumDigits)))) return "";
  futimens(file.get(), nullptr);
  return whole.substr(kChecksumDigits);
}

void remember(std::string_view key, std::string_view bytes) {
  const Descriptor folder = openFolder();
  const std::string name = checksum(key);
  const std::string draft = fmt::format("{}.{}", name, syscall(SYS_gettid));
  const Descriptor file(openat(folder.get(), draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  if (!file) return;
  if (!writeWhole(file, checksum(bytes)) || !writeWhole(file, bytes) ||
      renameat(folder.get(), draft.c_str(), folder.get(), name.c_str()) != 0) {
    unlinkat(folder.get(), draft.c_str(), 0);
  }
  static std::once_flag once;
  std::call_once(once, trim, folder);
}

}  // namespace sol::gpu
