// A device with memory of its own, as all of a process's plans share it.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "client/heap.h"

namespace sol::client {

// What has crossed between the host and any device in this process, in bytes.
struct Traffic {
  std::atomic<int64_t> weights;
  std::atomic<int64_t> uploaded;  // All but the weights.
  std::atomic<int64_t> downloaded;
};
Traffic& traffic();

// A weight's copy on the device.
struct Mirror {
  std::shared_ptr<char> memory;
  std::string checksum;  // Empty until it has arrived.
};

// It serves one call at a time, so all but the first three functions need its lock.
class Device {
 public:
  // It lasts as long as the process. The one that is `lent` is for work on a framework's streams.
  static Device& of(const SolRuntimePlugin& runtime, uint32_t index, bool lent = false);
  std::unique_lock<std::mutex> lock() { return std::unique_lock(mutex_); }
  std::unique_lock<std::mutex> lockIfFree() { return {mutex_, std::try_to_lock}; }

  Queue& queue() { return queue_; }
  Heap& heap() { return heap_; }

  std::shared_ptr<char> upload(const void* host, size_t bytes, bool isWeight = false);
  void download(void* host, const void* device, size_t bytes);
  // Uploads the weight unless a plan still holds a copy of that memory with this checksum.
  std::shared_ptr<Mirror> mirror(const void* host, size_t bytes, const std::string& checksum);
  // After a failure, when uploads may not have arrived.
  void distrustMirrors();

 private:
  Device(const SolRuntimePlugin& runtime, uint32_t index) : queue_(runtime, 1, index), heap_(queue_) {}

  std::mutex mutex_;
  Queue queue_;
  Heap heap_;
  std::map<std::pair<const void*, size_t>, std::weak_ptr<Mirror>> mirrors_;
  size_t sweepAt_ = 0;
};

}  // namespace sol::client
