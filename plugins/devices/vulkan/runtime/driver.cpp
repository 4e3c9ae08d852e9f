#include <algorithm>

#include "plugins/devices/vulkan/runtime/device.h"

namespace sol::vulkan {
namespace {

// Discrete GPUs come first, then integrated ones, and then software implementations.
int rankOf(const Adapter& adapter) {
  const VkPhysicalDeviceType type = adapter.properties.deviceType;
  return type == VK_PHYSICAL_DEVICE_TYPE_DISCRETE_GPU ? 0 : type == VK_PHYSICAL_DEVICE_TYPE_CPU ? 2 : 1;
}

class Driver : public gpu::Driver {
 public:
  Driver() {
    uint32_t count = 0;
    check(api_.EnumeratePhysicalDevices(api_.instance, &count, nullptr), "list its devices");
    for (VkPhysicalDevice handle : listOf<VkPhysicalDevice>(api_.EnumeratePhysicalDevices, api_.instance))
      adapters_.emplace_back(api_, handle);
    std::ranges::stable_sort(adapters_, {}, rankOf);
    std::ranges::transform(adapters_, std::back_inserter(targets), &Adapter::target);
  }

  std::unique_ptr<gpu::Device> open(size_t index) override { return std::make_unique<Device>(api_, adapters_[index]); }

 private:
  Api api_;
  std::vector<Adapter> adapters_;
};

}  // namespace
}  // namespace sol::vulkan

const char* const sol::gpu::kRuntimeName = "vulkan";

std::unique_ptr<sol::gpu::Driver> sol::gpu::startDriver() { return std::make_unique<vulkan::Driver>(); }
