#include "plugins/devices/vulkan/runtime/device.h"

#include <bit>
#include <cstring>

#include "plugins/devices/gpu/runtime/driver_cache.h"
#include "support/text/quantity.h"

namespace sol::vulkan {
namespace {

constexpr VkDeviceAddress kAlignment = 64;

// Calls a function when it ends.
template <class Function>
auto atEnd(Function function) {
  const auto call = [function](void*) { function(); };
  return std::unique_ptr<void, decltype(call)>(&function, call);
}

}  // namespace

Buffer::Buffer(const Device& device, size_t bytes) : bytes(bytes), device_(device) {
  if (bytes > device.adapter.largestAllocation) {
    fail(SOL_UNAVAILABLE, "Vulkan cannot allocate {}: {} allows no more than {} in one piece", bytesText(bytes),
         device.adapter.target.model, bytesText(device.adapter.largestAllocation));
  }
  const VkBufferUsageFlags usage = VK_BUFFER_USAGE_TRANSFER_SRC_BIT | VK_BUFFER_USAGE_TRANSFER_DST_BIT |
                                   VK_BUFFER_USAGE_STORAGE_BUFFER_BIT | VK_BUFFER_USAGE_INDIRECT_BUFFER_BIT |
                                   VK_BUFFER_USAGE_SHADER_DEVICE_ADDRESS_BIT;
  const VkBufferCreateInfo wanted{VK_STRUCTURE_TYPE_BUFFER_CREATE_INFO, nullptr, 0, bytes, usage};
  check(device.api.CreateBuffer(device.handle, &wanted, nullptr, &handle), "allocate " + bytesText(bytes));
}

Buffer::Buffer(const Device& device, size_t bytes, bool onHost) : Buffer(device, bytes) {
  const Api& api = device_.api;
  VkMemoryRequirements needs{};
  api.GetBufferMemoryRequirements(device_.handle, handle, &needs);
  // Types are listed with the plainest and fastest first. The host reads slowly from memory that it does not cache.
  const VkMemoryPropertyFlags visible = VK_MEMORY_PROPERTY_HOST_VISIBLE_BIT | VK_MEMORY_PROPERTY_HOST_COHERENT_BIT;
  const auto typeWith = [&](VkMemoryPropertyFlags flags) {
    uint32_t type = 0;
    const auto suits = [&] {
      return (needs.memoryTypeBits >> type & 1U) != 0 &&
             (device_.memory.memoryTypes[type].propertyFlags & flags) == flags;
    };
    while (type < device_.memory.memoryTypeCount && !suits()) ++type;
    return type;
  };
  uint32_t type = typeWith(onHost ? visible | VK_MEMORY_PROPERTY_HOST_CACHED_BIT
                                  : VkMemoryPropertyFlags{VK_MEMORY_PROPERTY_DEVICE_LOCAL_BIT});
  if (type == device_.memory.memoryTypeCount) type = typeWith(visible);
  const VkDeviceSize heap = device_.memory.memoryHeaps[device_.memory.memoryTypes[type].heapIndex].size;
  const VkMemoryAllocateFlagsInfo addressed{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_FLAGS_INFO, nullptr,
                                            VK_MEMORY_ALLOCATE_DEVICE_ADDRESS_BIT};
  const VkMemoryAllocateInfo wanted{VK_STRUCTURE_TYPE_MEMORY_ALLOCATE_INFO, &addressed, needs.size, type};
  const std::string action = "allocate " + bytesText(bytes);
  check(needs.size > heap ? VK_ERROR_OUT_OF_DEVICE_MEMORY
                          : api.AllocateMemory(device_.handle, &wanted, nullptr, &memory_),
        action);
  check(api.BindBufferMemory(device_.handle, handle, memory_, 0), action);
  if (onHost) {
    void* start = nullptr;
    check(api.MapMemory(device_.handle, memory_, 0, VK_WHOLE_SIZE, 0, &start), action);
    mapped = static_cast<char*>(start);
  }
  const VkBufferDeviceAddressInfo which{VK_STRUCTURE_TYPE_BUFFER_DEVICE_ADDRESS_INFO, nullptr, handle};
  address = api.GetBufferDeviceAddress(device_.handle, &which);
}

Buffer::~Buffer() {
  device_.api.DestroyBuffer(device_.handle, handle, nullptr);
  device_.api.FreeMemory(device_.handle, memory_, nullptr);
}

Pipeline::~Pipeline() { device.api.DestroyPipeline(device.handle, handle, nullptr); }

Device::Device(const Api& api, const Adapter& adapter) : api(api), adapter(adapter), handle(adapter.open(api)) {
  api.GetDeviceQueue(handle, adapter.queueFamily, 0, &queue_);
  api.GetPhysicalDeviceMemoryProperties(adapter.handle, &memory);
  const VkPushConstantRange arguments{VK_SHADER_STAGE_COMPUTE_BIT, 0, 2 * sizeof(VkDeviceAddress)};
  const VkPipelineLayoutCreateInfo wanted{.sType = VK_STRUCTURE_TYPE_PIPELINE_LAYOUT_CREATE_INFO,
                                          .pushConstantRangeCount = 1,
                                          .pPushConstantRanges = &arguments};
  check(api.CreatePipelineLayout(handle, &wanted, nullptr, &layout), "open " + adapter.target.model);
}

void* Device::allocate(size_t bytes) {
  auto buffer = std::make_unique<Buffer>(*this, bytes + kAlignment, false);
  const VkDeviceAddress start = buffer->address;
  const std::scoped_lock lock(mutex_);
  buffers_[start] = std::move(buffer);
  return std::bit_cast<void*>((start + kAlignment - 1) / kAlignment * kAlignment);
}

void Device::release(void* memory) {
  const std::scoped_lock lock(mutex_);
  buffers_.erase(std::prev(buffers_.upper_bound(std::bit_cast<VkDeviceAddress>(memory))));
}

std::pair<VkBuffer, VkDeviceSize> Device::locate(const void* address, size_t bytes) {
  const auto wanted = std::bit_cast<VkDeviceAddress>(address);
  const std::scoped_lock lock(mutex_);
  if (const auto after = buffers_.upper_bound(wanted); after != buffers_.begin()) {
    const Buffer& buffer = *std::prev(after)->second;
    if (wanted + bytes <= buffer.address + buffer.bytes) return {buffer.handle, wanted - buffer.address};
  }
  fail(SOL_INVALID, "{} bytes at {} are not the device's memory", bytes, address);
}

void Device::submit(std::span<const VkCommandBuffer> commands, VkFence fence) {
  const VkSubmitInfo work{.sType = VK_STRUCTURE_TYPE_SUBMIT_INFO,
                          .commandBufferCount = static_cast<uint32_t>(commands.size()),
                          .pCommandBuffers = commands.data()};
  const std::scoped_lock lock(mutex_);
  check(api.QueueSubmit(queue_, 1, &work, fence), "run kernels");
}

// Each program has a pipeline cache of its own, so that processes never overwrite what others have added.
std::shared_ptr<gpu::Pipeline> Device::build(const gpu::ProgramCode& program) {
  const VkPhysicalDeviceProperties& about = adapter.properties;
  const std::string key = fmt::format("vulkan {} {} {} {:02x} {}", about.vendorID, about.deviceID, about.driverVersion,
                                      fmt::join(about.pipelineCacheUUID, ""), program.code);
  const std::string known = gpu::recall(key);
  const VkPipelineCacheCreateInfo contents{VK_STRUCTURE_TYPE_PIPELINE_CACHE_CREATE_INFO, nullptr, 0, known.size(),
                                           known.data()};
  VkPipelineCache cache = VK_NULL_HANDLE;
  check(api.CreatePipelineCache(handle, &contents, nullptr, &cache), "build a kernel");
  const auto dropCache = atEnd([&] { api.DestroyPipelineCache(handle, cache, nullptr); });

  std::vector<uint32_t> words(program.code.size() / sizeof(uint32_t));
  std::memcpy(words.data(), program.code.data(), words.size() * sizeof(uint32_t));
  const VkShaderModuleCreateInfo code{VK_STRUCTURE_TYPE_SHADER_MODULE_CREATE_INFO, nullptr, 0,
                                      words.size() * sizeof(uint32_t), words.data()};
  VkShaderModule module = VK_NULL_HANDLE;
  check(api.CreateShaderModule(handle, &code, nullptr, &module), "build a kernel");
  const auto dropModule = atEnd([&] { api.DestroyShaderModule(handle, module, nullptr); });
  api.requireValid();

  const VkPipelineShaderStageRequiredSubgroupSizeCreateInfo size{
      VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_REQUIRED_SUBGROUP_SIZE_CREATE_INFO, nullptr,
      static_cast<uint32_t>(program.needs.subgroup)};
  VkComputePipelineCreateInfo wanted{.sType = VK_STRUCTURE_TYPE_COMPUTE_PIPELINE_CREATE_INFO,
                                     .stage = {.sType = VK_STRUCTURE_TYPE_PIPELINE_SHADER_STAGE_CREATE_INFO,
                                               .stage = VK_SHADER_STAGE_COMPUTE_BIT,
                                               .module = module,
                                               .pName = "main"},
                                     .layout = layout};
  if (program.needs.subgroup != 0) {
    wanted.stage.flags = VK_PIPELINE_SHADER_STAGE_CREATE_REQUIRE_FULL_SUBGROUPS_BIT;
    wanted.stage.pNext = adapter.fixesSubgroups ? &size : nullptr;
  }
  VkPipeline built = VK_NULL_HANDLE;
  check(api.CreateComputePipelines(handle, cache, 1, &wanted, nullptr, &built), "build a kernel");
  auto pipeline = std::make_shared<Pipeline>(*this, built, pipelines_++);

  if (size_t bytes = 0; known.empty() && api.GetPipelineCacheData(handle, cache, &bytes, nullptr) == VK_SUCCESS) {
    std::string data(bytes, '\0');
    if (api.GetPipelineCacheData(handle, cache, &bytes, data.data()) == VK_SUCCESS)
      gpu::remember(key, data.substr(0, bytes));
  }
  return pipeline;
}

}  // namespace sol::vulkan
