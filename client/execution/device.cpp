#include "client/execution/device.h"

namespace sol::client {

Traffic& traffic() {
  static Traffic totals;
  return totals;
}

Device& Device::of(const SolRuntimePlugin& runtime, uint32_t index, bool zeroCopy) {
  static std::mutex mutex;
  static auto* const devices =
      new std::map<std::tuple<const SolRuntimePlugin*, uint32_t, bool>, std::unique_ptr<Device>>;
  const std::scoped_lock lock(mutex);
  std::unique_ptr<Device>& device = (*devices)[{&runtime, index, zeroCopy}];
  if (!device) device.reset(new Device(runtime, index));
  return *device;
}

std::shared_ptr<char> Device::upload(const void* host, size_t bytes, bool isWeight) {
  std::shared_ptr<char> memory = heap_.allocate(bytes);
  queue_.upload(memory.get(), host, bytes);
  std::atomic<int64_t>& total = isWeight ? traffic().weights : traffic().uploaded;
  total += static_cast<int64_t>(bytes);
  return memory;
}

void Device::download(void* host, const void* device, size_t bytes) {
  queue_.download(host, device, bytes);
  traffic().downloaded += static_cast<int64_t>(bytes);
}

std::shared_ptr<Mirror> Device::mirror(const void* host, size_t bytes, const std::string& checksum) {
  if (mirrors_.size() >= sweepAt_) {
    std::erase_if(mirrors_, [](const auto& entry) { return entry.second.expired(); });
    sweepAt_ = 2 * mirrors_.size() + 64;
  }
  std::weak_ptr<Mirror>& known = mirrors_[{host, bytes}];
  std::shared_ptr<Mirror> mirror = known.lock();
  if (!mirror) known = mirror = std::make_shared<Mirror>();
  if (mirror->checksum != checksum) {
    // Uploads into new memory, so a plan that has frozen the old values keeps them.
    *mirror = {};
    *mirror = {upload(host, bytes, true), checksum};
  }
  return mirror;
}

void Device::distrustMirrors() {
  for (const auto& [place, known] : mirrors_) {
    if (const std::shared_ptr<Mirror> mirror = known.lock()) mirror->checksum.clear();
  }
}

}  // namespace sol::client
