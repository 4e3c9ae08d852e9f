#include "plugins/devices/vulkan/runtime/api.h"

#include <utility>

#include "plugins/devices/gpu/runtime/vendor_library.h"

namespace sol::vulkan {
namespace {

constexpr const char* kValidationLayer = "VK_LAYER_KHRONOS_validation";

std::string causeOf(VkResult result) {
  switch (result) {
    case VK_ERROR_OUT_OF_DEVICE_MEMORY: return "the device has too little memory";
    case VK_ERROR_OUT_OF_HOST_MEMORY: return "the host has too little memory";
    case VK_ERROR_DEVICE_LOST: return "the device was lost; it was reset or removed, or a kernel ran past its watchdog";
    case VK_ERROR_INCOMPATIBLE_DRIVER: return "no Vulkan driver is installed";
    case VK_ERROR_INITIALIZATION_FAILED: return "no driver could start a device";
    case VK_ERROR_LAYER_NOT_PRESENT: return "SOL_VULKAN_VALIDATION is set, and the validation layers are not installed";
    case VK_ERROR_TOO_MANY_OBJECTS: return "the driver allows no more allocations";
    default: return fmt::format("VkResult {}", static_cast<int>(result));
  }
}

}  // namespace

void check(VkResult result, std::string_view action) {
  if (result < VK_SUCCESS) fail(SOL_UNAVAILABLE, "Vulkan cannot {}: {}", action, causeOf(result));
}

VkBool32 Api::onMessage(VkDebugUtilsMessageSeverityFlagBitsEXT /*severity*/, VkDebugUtilsMessageTypeFlagsEXT /*types*/,
                        const VkDebugUtilsMessengerCallbackDataEXT* message, void* self) {
  const auto& api = *static_cast<const Api*>(self);
  std::fprintf(stderr, "sol: Vulkan validation: %s\n", message->pMessage);
  const std::scoped_lock lock(api.mutex_);
  if (api.complaint_.empty()) api.complaint_ = message->pMessage;
  return VK_FALSE;
}

void Api::requireValid() const {
  const std::scoped_lock lock(mutex_);
  if (!complaint_.empty()) fail(SOL_INTERNAL, "the validation layers report: {}", std::exchange(complaint_, {}));
}

Api::Api() {
  const gpu::VendorLibrary loader({"libvulkan.so.1"}, "SOL_VULKAN_LIBRARY", "install the Vulkan loader and a driver");
  const PFN_vkGetInstanceProcAddr lookUp = loader.find("vkGetInstanceProcAddr");
  const auto find = [&]<class Function>(const char* name, Function& function) {
    function = reinterpret_cast<Function>(lookUp(instance, name));
    return function != nullptr;
  };

  const VkApplicationInfo application{
      .sType = VK_STRUCTURE_TYPE_APPLICATION_INFO, .pEngineName = "SOL", .apiVersion = VK_API_VERSION_1_3};
  VkInstanceCreateInfo wanted{.sType = VK_STRUCTURE_TYPE_INSTANCE_CREATE_INFO, .pApplicationInfo = &application};
  const VkValidationFeatureEnableEXT hazards = VK_VALIDATION_FEATURE_ENABLE_SYNCHRONIZATION_VALIDATION_EXT;
  const VkValidationFeaturesEXT checks{VK_STRUCTURE_TYPE_VALIDATION_FEATURES_EXT, nullptr, 1, &hazards};
  const std::array extensions{VK_EXT_DEBUG_UTILS_EXTENSION_NAME, VK_EXT_VALIDATION_FEATURES_EXTENSION_NAME};
  const std::string setting = environment("SOL_VULKAN_VALIDATION");
  const bool validates = !setting.empty() && setting != "0";
  if (validates) {
    wanted.pNext = &checks;
    wanted.enabledLayerCount = 1;
    wanted.ppEnabledLayerNames = &kValidationLayer;
    wanted.enabledExtensionCount = extensions.size();
    wanted.ppEnabledExtensionNames = extensions.data();
  }
  PFN_vkCreateInstance create = nullptr;
  if (!find("vkCreateInstance", create)) fail(SOL_UNAVAILABLE, "the Vulkan loader lacks vkCreateInstance");
  check(create(&wanted, nullptr, &instance), "start");

#define SOL_FIND(name) \
  if (!find("vk" #name, name)) fail(SOL_UNAVAILABLE, "the Vulkan loader is older than 1.2: it lacks vk" #name);
  SOL_VULKAN_FUNCTIONS(SOL_FIND)
#undef SOL_FIND
  find("vkGetPhysicalDeviceCooperativeMatrixPropertiesKHR", GetMatrixShapes);

  if (PFN_vkCreateDebugUtilsMessengerEXT listen = nullptr;
      validates && find("vkCreateDebugUtilsMessengerEXT", listen)) {
    const VkDebugUtilsMessengerCreateInfoEXT listener{
        .sType = VK_STRUCTURE_TYPE_DEBUG_UTILS_MESSENGER_CREATE_INFO_EXT,
        .messageSeverity =
            VK_DEBUG_UTILS_MESSAGE_SEVERITY_WARNING_BIT_EXT | VK_DEBUG_UTILS_MESSAGE_SEVERITY_ERROR_BIT_EXT,
        .messageType = VK_DEBUG_UTILS_MESSAGE_TYPE_VALIDATION_BIT_EXT,
        .pfnUserCallback = onMessage,
        .pUserData = this};
    VkDebugUtilsMessengerEXT messenger = VK_NULL_HANDLE;
    check(listen(instance, &listener, nullptr, &messenger), "listen to the validation layers");
  }
}

}  // namespace sol::vulkan
