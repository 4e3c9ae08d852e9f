// What a physical device offers.
#pragma once

#include "plugins/devices/gpu/format/target.h"
#include "plugins/devices/vulkan/runtime/api.h"

namespace sol::vulkan {

struct Adapter {
  Adapter(const Api& api, VkPhysicalDevice handle);

  // With the features that `target` promises.
  VkDevice open(const Api& api) const;

  VkPhysicalDevice handle;
  VkPhysicalDeviceProperties properties{};
  gpu::Target target;
  uint32_t queueFamily = 0;
  VkDeviceSize largestAllocation = 0;
  bool fixesSubgroups = false;  // Whether a pipeline must ask for their size. If not, there is only one.
};

}  // namespace sol::vulkan
