// Vulkan's functions, as the loader gives them at run time.
#pragma once

#define VK_NO_PROTOTYPES
#include <vulkan/vulkan_core.h>

#include <array>
#include <mutex>
#include <string_view>
#include <vector>

#include "sdk/error.h"

namespace sol::vulkan {

// clang-format off
#define SOL_VULKAN_FUNCTIONS(F) \
  F(AllocateCommandBuffers) F(AllocateMemory) F(BeginCommandBuffer) F(BindBufferMemory) F(CmdBindPipeline) \
  F(CmdCopyBuffer) F(CmdDispatchIndirect) F(CmdPipelineBarrier) F(CmdPushConstants) F(CreateBuffer) \
  F(CreateCommandPool) F(CreateComputePipelines) F(CreateDevice) F(CreateFence) F(CreatePipelineCache) \
  F(CreatePipelineLayout) F(CreateShaderModule) F(DestroyBuffer) F(DestroyCommandPool) F(DestroyFence) \
  F(DestroyPipeline) F(DestroyPipelineCache) F(DestroyShaderModule) F(EndCommandBuffer) \
  F(EnumerateDeviceExtensionProperties) F(EnumeratePhysicalDevices) F(FreeCommandBuffers) F(FreeMemory) \
  F(GetBufferDeviceAddress) F(GetBufferMemoryRequirements) F(GetDeviceQueue) F(GetPhysicalDeviceFeatures2) \
  F(GetPhysicalDeviceMemoryProperties) F(GetPhysicalDeviceProperties) F(GetPhysicalDeviceProperties2) \
  F(GetPhysicalDeviceQueueFamilyProperties) F(GetPipelineCacheData) F(MapMemory) F(QueueSubmit) F(ResetFences) \
  F(WaitForFences)
// clang-format on

// VK_KHR_cooperative_matrix, which Debian 12's headers are too old for.
inline constexpr const char* kMatrixExtension = "VK_KHR_cooperative_matrix";
struct MatrixFeatures {
  uint32_t sType = 1000506000;
  void* pNext = nullptr;
  VkBool32 cooperativeMatrix = VK_FALSE;
  VkBool32 robustBufferAccess = VK_FALSE;
};
struct MatrixShape {
  enum : uint8_t { kFloat16 = 0, kFloat32 = 1, kSubgroup = 3 };
  uint32_t sType = 1000506001;
  void* pNext = nullptr;
  uint32_t rows = 0;
  uint32_t columns = 0;
  uint32_t depth = 0;
  std::array<uint32_t, 4> types{};  // The element types of A, B, C and the result.
  VkBool32 saturates = VK_FALSE;
  uint32_t scope = 0;
};

// An instance, which is never destroyed.
class Api {
 public:
  Api();
  Api(const Api&) = delete;
  Api& operator=(const Api&) = delete;

  // Fails with the first error that the validation layers have reported since the last call.
  void requireValid() const;

  VkInstance instance = VK_NULL_HANDLE;
#define SOL_DECLARE(name) PFN_vk##name name = nullptr;
  SOL_VULKAN_FUNCTIONS(SOL_DECLARE)
#undef SOL_DECLARE
  VkResult (*GetMatrixShapes)(VkPhysicalDevice, uint32_t*, MatrixShape*) = nullptr;  // Null with an older loader.

 private:
  static VkBool32 onMessage(VkDebugUtilsMessageSeverityFlagBitsEXT severity, VkDebugUtilsMessageTypeFlagsEXT types,
                            const VkDebugUtilsMessengerCallbackDataEXT* message, void* self);

  mutable std::mutex mutex_;
  mutable std::string complaint_;
};

// `action` completes "cannot ...".
void check(VkResult result, std::string_view action);

// For the functions that are asked first how many, and then for the items.
template <class Item, class Function, class... Args>
std::vector<Item> listOf(Function function, Args... args) {
  uint32_t count = 0;
  function(args..., &count, nullptr);
  std::vector<Item> items(count);
  function(args..., &count, items.data());
  items.resize(count);
  return items;
}

}  // namespace sol::vulkan
