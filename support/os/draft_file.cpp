#include "support/os/draft_file.h"

#include <fcntl.h>
#include <unistd.h>

#include <filesystem>
#include <random>

#include "sdk/error.h"

namespace sol {

namespace fs = std::filesystem;

DraftFile::DraftFile(std::string path, unsigned mode)
    : path_(std::move(path)), draft_(fmt::format("{}.{:08x}", path_, std::random_device()())) {
  std::error_code ignored;
  if (fs::exists(path_, ignored) && !fs::is_regular_file(path_, ignored)) {
    fail(SOL_INVALID, "cannot write {}: it is not a plain file", path_);
  }
  file_ = Descriptor(open(draft_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode));
  if (!file_) failSystem("cannot write " + path_);
}

DraftFile::~DraftFile() { unlink(draft_.c_str()); }

void DraftFile::write(std::string_view bytes) {
  if (!writeWhole(file_, bytes)) failSystem("cannot write " + path_);
  bytes_ += bytes.size();
}

uint64_t DraftFile::finish() {
  if (fsync(file_.get()) != 0 || rename(draft_.c_str(), path_.c_str()) != 0) failSystem("cannot write " + path_);
  return bytes_;
}

}  // namespace sol
