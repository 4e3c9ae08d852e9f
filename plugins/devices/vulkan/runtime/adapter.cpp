#include "plugins/devices/vulkan/runtime/adapter.h"

#include <algorithm>

namespace sol::vulkan {
namespace {

struct Features {
  Features(uint32_t version, bool matrices) {
    all.pNext = &v11;
    v11.pNext = &v12;
    if (version >= VK_API_VERSION_1_3) v12.pNext = &v13;
    if (matrices) v13.pNext = &matrix;
  }
  Features(const Features&) = delete;
  Features& operator=(const Features&) = delete;

  // Those that no kernel can do without.
  auto required() {
    using Entry = std::pair<const char*, VkBool32*>;
    return std::array{Entry{"bufferDeviceAddress", &v12.bufferDeviceAddress},
                      Entry{"shaderInt64", &all.features.shaderInt64},
                      Entry{"storageBuffer8BitAccess", &v12.storageBuffer8BitAccess},
                      Entry{"storageBuffer16BitAccess", &v11.storageBuffer16BitAccess},
                      Entry{"shaderInt8", &v12.shaderInt8},
                      Entry{"shaderInt16", &all.features.shaderInt16}};
  }
  auto forSubgroups() { return std::array{&v13.subgroupSizeControl, &v13.computeFullSubgroups}; }
  auto forMatrices() { return std::array{&matrix.cooperativeMatrix, &v12.shaderFloat16, &v12.vulkanMemoryModel}; }

  VkPhysicalDeviceFeatures2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_FEATURES_2};
  VkPhysicalDeviceVulkan11Features v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_FEATURES};
  VkPhysicalDeviceVulkan12Features v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_FEATURES};
  VkPhysicalDeviceVulkan13Features v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_FEATURES};
  MatrixFeatures matrix;
};

bool isOn(const VkBool32* feature) { return *feature == VK_TRUE; }

// Chooses the largest cooperative matrix shape with float16 operands and float32 accumulators.
void chooseMatrix(const Api& api, VkPhysicalDevice device, gpu::Limits& limits) {
  constexpr std::array<uint32_t, 4> kWanted{MatrixShape::kFloat16, MatrixShape::kFloat16, MatrixShape::kFloat32,
                                            MatrixShape::kFloat32};
  for (const MatrixShape& shape : listOf<MatrixShape>(api.GetMatrixShapes, device)) {
    const auto [rows, columns, depth] = std::tuple<int, int, int>(shape.rows, shape.columns, shape.depth);
    const bool suits = shape.types == kWanted && shape.scope == MatrixShape::kSubgroup && shape.saturates == VK_FALSE &&
                       rows % 8 == 0 && columns % 8 == 0 && std::max({rows, columns, depth}) <= 16;
    if (!suits || rows * columns * depth <= limits.mmaM * limits.mmaN * limits.mmaK) continue;
    std::tie(limits.mmaM, limits.mmaN, limits.mmaK) = std::tie(rows, columns, depth);
  }
}

}  // namespace

Adapter::Adapter(const Api& api, VkPhysicalDevice handle) : handle(handle) {
  api.GetPhysicalDeviceProperties(handle, &properties);
  target.model = static_cast<const char*>(properties.deviceName);
  if (properties.apiVersion < VK_API_VERSION_1_2) {
    target.unavailable = "its driver is older than Vulkan 1.2";
    return;
  }
  const bool recent = properties.apiVersion >= VK_API_VERSION_1_3;
  VkPhysicalDeviceVulkan13Properties v13{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_3_PROPERTIES};
  VkPhysicalDeviceVulkan12Properties v12{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_2_PROPERTIES,
                                         recent ? &v13 : nullptr, VK_DRIVER_ID_MAX_ENUM};
  VkPhysicalDeviceVulkan11Properties v11{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_VULKAN_1_1_PROPERTIES, &v12};
  VkPhysicalDeviceProperties2 all{VK_STRUCTURE_TYPE_PHYSICAL_DEVICE_PROPERTIES_2, &v11};
  api.GetPhysicalDeviceProperties2(handle, &all);
  largestAllocation = v11.maxMemoryAllocationSize;

  const auto extensions = listOf<VkExtensionProperties>(api.EnumerateDeviceExtensionProperties, handle, nullptr);
  const bool matrices =
      recent && api.GetMatrixShapes != nullptr && std::ranges::any_of(extensions, [](const auto& each) {
        return std::string_view(static_cast<const char*>(each.extensionName)) == kMatrixExtension;
      });
  Features features(properties.apiVersion, matrices);
  api.GetPhysicalDeviceFeatures2(handle, &features.all);
  std::vector<std::string> lacking;
  for (const auto& [name, feature] : features.required()) {
    if (!isOn(feature)) lacking.emplace_back(name);
  }
  if (v12.shaderSignedZeroInfNanPreserveFloat32 == VK_FALSE)
    lacking.emplace_back("shaderSignedZeroInfNanPreserveFloat32");
  const auto families = listOf<VkQueueFamilyProperties>(api.GetPhysicalDeviceQueueFamilyProperties, handle);
  const auto family =
      std::ranges::find_if(families, [](const auto& each) { return (each.queueFlags & VK_QUEUE_COMPUTE_BIT) != 0; });
  if (family == families.end()) lacking.emplace_back("a compute queue");
  queueFamily = family - families.begin();
  if (!lacking.empty()) target.unavailable = fmt::format("it lacks {}", fmt::join(lacking, ", "));

  const VkPhysicalDeviceLimits& most = properties.limits;
  gpu::Limits& limits = target.limits;
  limits = {
      .threads =
          static_cast<int>(std::min({most.maxComputeWorkGroupInvocations, most.maxComputeWorkGroupSize[0], 1024U})),
      .sharedBytes = static_cast<int>(std::min(most.maxComputeSharedMemorySize, 1U << 20U)),
      .vector = 4,
      .float64 = features.all.features.shaderFloat64 == VK_TRUE && v12.shaderSignedZeroInfNanPreserveFloat64 == VK_TRUE
                     ? 1
                     : 0,
      .processor = properties.deviceType == VK_PHYSICAL_DEVICE_TYPE_CPU ? 1 : 0};
  fixesSubgroups = v13.minSubgroupSize != v13.maxSubgroupSize;
  if (std::ranges::all_of(features.forSubgroups(), isOn) &&
      (v11.subgroupSupportedOperations & VK_SUBGROUP_FEATURE_SHUFFLE_BIT) != 0 &&
      (!fixesSubgroups || (v13.requiredSubgroupSizeStages & VK_SHADER_STAGE_COMPUTE_BIT) != 0)) {
    limits.subgroup = static_cast<int>(v11.subgroupSize);
    limits.threads = static_cast<int>(
        std::min<int64_t>(limits.threads, int64_t{limits.subgroup} * v13.maxComputeWorkgroupSubgroups));
    if (std::ranges::all_of(features.forMatrices(), isOn)) chooseMatrix(api, handle, limits);
  }
  target.architecture = architectureOf(target);
}

VkDevice Adapter::open(const Api& api) const {
  const bool matrices = target.limits.mmaM != 0;
  Features features(properties.apiVersion, matrices);
  for (const auto& [name, feature] : features.required()) *feature = VK_TRUE;
  for (VkBool32* feature : features.forSubgroups()) *feature = target.limits.subgroup != 0 ? VK_TRUE : VK_FALSE;
  for (VkBool32* feature : features.forMatrices()) *feature = matrices ? VK_TRUE : VK_FALSE;
  features.all.features.shaderFloat64 = target.limits.float64;
  const float priority = 1;
  const VkDeviceQueueCreateInfo queue{
      VK_STRUCTURE_TYPE_DEVICE_QUEUE_CREATE_INFO, nullptr, 0, queueFamily, 1, &priority};
  const VkDeviceCreateInfo wanted{.sType = VK_STRUCTURE_TYPE_DEVICE_CREATE_INFO,
                                  .pNext = &features.all,
                                  .queueCreateInfoCount = 1,
                                  .pQueueCreateInfos = &queue,
                                  .enabledExtensionCount = matrices ? 1U : 0U,
                                  .ppEnabledExtensionNames = &kMatrixExtension};
  VkDevice device = VK_NULL_HANDLE;
  check(api.CreateDevice(handle, &wanted, nullptr, &device), "open " + target.model);
  return device;
}

}  // namespace sol::vulkan
