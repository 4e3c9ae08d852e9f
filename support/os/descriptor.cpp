#include "support/os/descriptor.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <thread>

#include "sdk/error.h"

namespace sol {

Descriptor::~Descriptor() {
  if (fd_ >= 0) close(fd_);
}

bool writeWhole(const Descriptor& file, std::string_view bytes) {
  while (!bytes.empty()) {
    const ssize_t written = write(file.get(), bytes.data(), bytes.size());
    if (written < 0) return false;
    bytes.remove_prefix(written);
  }
  return true;
}

Descriptor sealedFile(std::string_view bytes) {
  Descriptor file(memfd_create("sol", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file) failSystem("cannot make a file in memory");
  if (!writeWhole(file, bytes)) failSystem("cannot fill a file in memory");
  if (fcntl(file.get(), F_ADD_SEALS, F_SEAL_WRITE | F_SEAL_GROW | F_SEAL_SHRINK | F_SEAL_SEAL) != 0) {
    failSystem("cannot seal a file in memory");
  }
  return file;
}

std::string readWhole(const Descriptor& file) {
  struct stat status{};
  if (fstat(file.get(), &status) != 0) failSystem("cannot read a file");
  std::string bytes(status.st_size, '\0');
  for (size_t done = 0; done < bytes.size();) {
    const ssize_t count = pread(file.get(), bytes.data() + done, bytes.size() - done, static_cast<off_t>(done));
    if (count <= 0) failSystem("cannot read a file");
    done += count;
  }
  return bytes;
}

Descriptor lockFile(const std::string& path, int timeoutSeconds, const std::function<void()>& waiting) {
  Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600));
  if (!file) failSystem("cannot open " + path);
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(timeoutSeconds);
  while (flock(file.get(), LOCK_EX | LOCK_NB) != 0) {
    if (errno != EWOULDBLOCK && errno != EINTR) failSystem("cannot lock " + path);
    if (std::chrono::steady_clock::now() > deadline) fail(SOL_UNAVAILABLE, "another process holds {}", path);
    if (waiting) waiting();
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  return file;
}

}  // namespace sol
