// A device with memory of its own. All the plans in a process share one such object per device.
#pragma once

#include <atomic>
#include <map>
#include <memory>
#include <mutex>

#include "client/execution/heap.h"

namespace sol::client {

// The bytes that this process has copied between the host and any device, and the calls that its plans have made.
struct Traffic {
  std::atomic<int64_t> libraryCalls;
  std::atomic<int64_t> weights;
  std::atomic<int64_t> uploaded;  // All but the weights.
  std::atomic<int64_t> downloaded;
};
Traffic& traffic();

// A weight's copy on the device.
struct Mirror {
  std::shared_ptr<char> memory;
  std::string checksum;  // Empty until the upload has been made.
};

// It serves one call at a time: every function but of(), lock() and lockIfFree() needs its lock.
class Device {
 public:
  // If its scope ends with an exception, uploads may have failed, so it invalidates all mirrors.
  class Lock {
   public:
    explicit Lock(Device& device) : device_(device), lock_(device.mutex_) {}
    Lock(const Lock&) = delete;
    Lock& operator=(const Lock&) = delete;
    ~Lock() {
      if (std::uncaught_exceptions() > exceptions_) device_.distrustMirrors();
    }

   private:
    Device& device_;
    std::scoped_lock<std::mutex> lock_;
    int exceptions_ = std::uncaught_exceptions();
  };

  // The Device lives as long as the process. Work on a framework's streams gets a separate one, with `zeroCopy`.
  static Device& of(const SolRuntimePlugin& runtime, uint32_t index, bool zeroCopy = false);
  Lock lock() { return Lock(*this); }
  std::unique_lock<std::mutex> lockIfFree() { return {mutex_, std::try_to_lock}; }

  Queue& queue() { return queue_; }
  Heap& heap() { return heap_; }

  std::shared_ptr<char> upload(const void* host, size_t bytes, bool isWeight = false);
  void download(void* host, const void* device, size_t bytes);
  // Uploads the weight unless a plan still holds a copy of that memory with this checksum.
  std::shared_ptr<Mirror> mirror(const void* host, size_t bytes, const std::string& checksum);

 private:
  void distrustMirrors();
  Device(const SolRuntimePlugin& runtime, uint32_t index) : queue_(runtime, 1, index), heap_(queue_) {}

  std::mutex mutex_;
  Queue queue_;
  Heap heap_;
  std::map<std::pair<const void*, size_t>, std::weak_ptr<Mirror>> mirrors_;
  size_t sweepAt_ = 0;
};

}  // namespace sol::client
