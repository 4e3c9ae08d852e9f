// Brings one plan's tensors from the host to a device with memory of its own.
#pragma once

#include "client/execution/device.h"

namespace sol::client {

// What a plan's calls have spent on checksums and copies.
struct CopyCosts {
  int64_t checksumBytes = 0;
  double checksumSeconds = 0;
  int64_t copiedBytes = 0;
};

// All its functions need the device's lock.
class Offloader {
 public:
  std::string checksumOf(const void* host, int64_t bytes);
  // A weight is uploaded only if its checksum has changed, and stays on the device for the plan's next call.
  std::shared_ptr<char> upload(Device& device, int32_t buffer, const void* host, int64_t bytes, bool isWeight);
  void download(Device& device, void* host, const void* memory, int64_t bytes);

  // Keeps a weight's mirror alive, so that other plans can share it.
  std::shared_ptr<char> keep(int32_t buffer, std::shared_ptr<Mirror> mirror) {
    return (mirrors_[buffer] = std::move(mirror))->memory;
  }

  CopyCosts costs;

 private:
  std::map<int32_t, std::shared_ptr<Mirror>> mirrors_;
};

}  // namespace sol::client
