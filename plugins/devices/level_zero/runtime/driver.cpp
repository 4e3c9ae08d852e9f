#include <algorithm>
#include <functional>

#include "plugins/devices/level_zero/runtime/api.h"

namespace sol::level_zero {
namespace {

// Every one of Intel's GPUs has it.
constexpr uint32_t kSubgroup = 16;

// Of a function that gives a count, and then the items. Each starts as `blank`.
template <class Item, class Function>
std::vector<Item> listOf(const Function& function, const Item& blank = {}) {
  uint32_t count = 0;
  check(function(&count, nullptr), "list its devices");
  std::vector<Item> items(count, blank);
  if (count > 0) check(function(&count, items.data()), "list its devices");
  return items;
}

class Driver : public gpu::Driver {
 public:
  Driver() {
    for (ze_driver_handle_t driver : listOf<ze_driver_handle_t>(api_.zeDriverGet)) {
      for (ze_device_handle_t device : listOf<ze_device_handle_t>(std::bind_front(api_.zeDeviceGet, driver)))
        add(driver, device);
    }
  }

  std::unique_ptr<gpu::Device> open(size_t index) override { return openDevice(api_, adapters_[index]); }

 private:
  void add(ze_driver_handle_t driver, ze_device_handle_t device) {
    ze_driver_properties_t release{ZE_STRUCTURE_TYPE_DRIVER_PROPERTIES};
    ze_device_properties_t about{ZE_STRUCTURE_TYPE_DEVICE_PROPERTIES, nullptr, ZE_DEVICE_TYPE_GPU};
    ze_device_compute_properties_t compute{ZE_STRUCTURE_TYPE_DEVICE_COMPUTE_PROPERTIES};
    ze_device_module_properties_t modules{ZE_STRUCTURE_TYPE_DEVICE_MODULE_PROPERTIES};
    for (const ze_result_t status :
         {api_.zeDriverGetProperties(driver, &release), api_.zeDeviceGetProperties(device, &about),
          api_.zeDeviceGetComputeProperties(device, &compute), api_.zeDeviceGetModuleProperties(device, &modules)})
      check(status, "list its devices");
    if (about.type != ZE_DEVICE_TYPE_GPU) return;
    const auto groups = listOf<ze_command_queue_group_properties_t>(
        std::bind_front(api_.zeDeviceGetCommandQueueGroupProperties, device),
        {ZE_STRUCTURE_TYPE_COMMAND_QUEUE_GROUP_PROPERTIES});
    const auto group = std::ranges::find_if(
        groups, [](const auto& each) { return (each.flags & ZE_COMMAND_QUEUE_GROUP_PROPERTY_FLAG_COMPUTE) != 0; });
    const bool shuffles =
        std::ranges::count(std::span(compute.subGroupSizes).first(compute.numSubGroupSizes), kSubgroup) > 0;
    gpu::Target& target = targets.emplace_back();
    target.model = static_cast<const char*>(about.name);
    target.uuid = gpu::uuidText(std::to_array(about.uuid.id));
    target.limits = {.threads = static_cast<int>(std::min({compute.maxTotalGroupSize, compute.maxGroupSizeX, 1024U})),
                     .sharedBytes = static_cast<int>(std::min(compute.maxSharedLocalMemory, 1U << 20U)),
                     .subgroup = shuffles ? static_cast<int>(kSubgroup) : 0,
                     .vector = 4,
                     .float64 = (modules.flags & ZE_DEVICE_MODULE_FLAG_FP64) != 0 ? 1 : 0};
    target.architecture = architectureOf(target);
    if (modules.spirvVersionSupported < ZE_MAKE_VERSION(1U, 2U))
      target.unavailable = "its driver cannot read SPIR-V 1.2";
    if ((modules.flags & ZE_DEVICE_MODULE_FLAG_FP16) == 0) target.unavailable = "it lacks float16";
    if (group == groups.end()) target.unavailable = "it has no queue for kernels";
    adapters_.push_back({driver, device, static_cast<uint32_t>(group - groups.begin()),
                         fmt::format("level zero {} {} {}", about.vendorId, about.deviceId, release.driverVersion)});
  }

  Api api_;
  std::vector<Adapter> adapters_;
};

}  // namespace
}  // namespace sol::level_zero

const char* const sol::gpu::kRuntimeName = "intel";

std::unique_ptr<sol::gpu::Driver> sol::gpu::startDriver() { return std::make_unique<level_zero::Driver>(); }
