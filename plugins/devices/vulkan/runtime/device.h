#pragma once

#include <atomic>
#include <map>

#include "plugins/devices/gpu/runtime/device.h"
#include "plugins/devices/vulkan/runtime/adapter.h"

namespace sol::vulkan {

class Device;

// With memory of its own: the device's, or the host's.
class Buffer {
 public:
  Buffer(const Device& device, size_t bytes, bool onHost);
  Buffer(const Buffer&) = delete;
  Buffer& operator=(const Buffer&) = delete;
  ~Buffer();

  VkBuffer handle = VK_NULL_HANDLE;
  size_t bytes;
  VkDeviceAddress address = 0;
  char* mapped = nullptr;  // If it is on the host.

 private:
  // Without memory yet. If the public constructor fails after this one, the destructor runs.
  Buffer(const Device& device, size_t bytes);

  const Device& device_;
  VkDeviceMemory memory_ = VK_NULL_HANDLE;
};

struct Pipeline : gpu::Pipeline {
  Pipeline(const Device& device, VkPipeline handle, uint64_t serial) : device(device), handle(handle), serial(serial) {}
  ~Pipeline() override;

  const Device& device;
  VkPipeline handle;
  uint64_t serial;  // Unlike the handle, it is never used again.
};

// Its addresses are Vulkan's own.
class Device : public gpu::Device {
 public:
  Device(const Api& api, const Adapter& adapter);

  std::unique_ptr<gpu::Stream> openStream() override;
  void* allocate(size_t bytes) override;
  void release(void* memory) override;
  std::shared_ptr<gpu::Pipeline> build(const gpu::ProgramCode& program) override;

  // The buffer that holds these bytes, and their offset in it.
  std::pair<VkBuffer, VkDeviceSize> locate(const void* address, size_t bytes);
  void submit(std::span<const VkCommandBuffer> commands, VkFence fence);

  const Api& api;
  const Adapter& adapter;
  VkDevice handle;
  VkPhysicalDeviceMemoryProperties memory{};
  VkPipelineLayout layout = VK_NULL_HANDLE;

 private:
  VkQueue queue_ = VK_NULL_HANDLE;
  std::mutex mutex_;
  std::map<VkDeviceAddress, std::unique_ptr<Buffer>> buffers_;
  std::atomic<uint64_t> pipelines_ = 0;
};

}  // namespace sol::vulkan
