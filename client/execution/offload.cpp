#include "client/execution/offload.h"

#include <chrono>

#include "support/crypto/checksum.h"

namespace sol::client {

std::string Offloader::checksumOf(const void* host, int64_t bytes) {
  const auto start = std::chrono::steady_clock::now();
  std::string found = checksum({static_cast<const char*>(host), static_cast<size_t>(bytes)});
  costs.checksumBytes += bytes;
  costs.checksumSeconds += std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return found;
}

std::shared_ptr<char> Offloader::upload(Device& device, int32_t buffer, const void* host, int64_t bytes,
                                        bool isWeight) {
  if (isWeight) return keep(buffer, device.mirror(host, bytes, checksumOf(host, bytes)));
  costs.copiedBytes += bytes;
  return device.upload(host, bytes);
}

void Offloader::download(Device& device, void* host, const void* memory, int64_t bytes) {
  device.download(host, memory, bytes);
  costs.copiedBytes += bytes;
}

}  // namespace sol::client
