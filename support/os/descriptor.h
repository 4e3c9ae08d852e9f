#pragma once

#include <functional>
#include <string>
#include <string_view>
#include <utility>

namespace sol {

// Owns a file descriptor.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  explicit operator bool() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// A file in memory that holds `bytes` and that nobody can change.
Descriptor sealedFile(std::string_view bytes);

// False, with errno set, if not all of them were written.
bool writeWhole(const Descriptor& file, std::string_view bytes);

// The whole of a regular file. It leaves the offset alone, which other processes may share.
std::string readWhole(const Descriptor& file);

// Waits for an exclusive lock on a file, which it makes if need be. The lock lasts as long as the result.
// `waiting` is called meanwhile, and may throw.
Descriptor lockFile(const std::string& path, int timeoutSeconds, const std::function<void()>& waiting = {});

}  // namespace sol
