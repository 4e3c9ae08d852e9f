// Stands before the Vulkan and OpenCL loaders, and fails as the variable DRIVER_FAULT says at that moment: "memory" or
// "lost". It also counts the launches that Vulkan is asked to record, and the waits for it.
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
#include <dlfcn.h>
#include <vulkan/vulkan_core.h>

#include <cstdlib>
#include <string_view>

namespace {

bool fails(std::string_view how) {
  const char* fault = std::getenv("DRIVER_FAULT");
  return fault != nullptr && fault == how;
}

template <class Function>
Function real(const char* library, const char* name, Function /*own*/) {
  return reinterpret_cast<Function>(dlsym(dlopen(library, RTLD_NOW), name));
}

constexpr const char* kVulkan = "libvulkan.so.1";
constexpr const char* kOpenCl = "libOpenCL.so.1";

VkResult allocate(VkDevice device, const VkMemoryAllocateInfo* info, const VkAllocationCallbacks* how,
                  VkDeviceMemory* memory) {
  return fails("memory") ? VK_ERROR_OUT_OF_DEVICE_MEMORY
                         : real(kVulkan, "vkAllocateMemory", allocate)(device, info, how, memory);
}

VkResult submit(VkQueue queue, uint32_t count, const VkSubmitInfo* work, VkFence fence) {
  return fails("lost") ? VK_ERROR_DEVICE_LOST : real(kVulkan, "vkQueueSubmit", submit)(queue, count, work, fence);
}

}  // namespace

extern "C" {

int recorded_launches = 0;
int waits = 0;

static void dispatch(VkCommandBuffer commands, VkBuffer buffer, VkDeviceSize offset) {
  ++recorded_launches;
  real(kVulkan, "vkCmdDispatchIndirect", dispatch)(commands, buffer, offset);
}

static VkResult await(VkDevice device, uint32_t count, const VkFence* fences, VkBool32 all, uint64_t timeout) {
  ++waits;
  return real(kVulkan, "vkWaitForFences", await)(device, count, fences, all, timeout);
}

PFN_vkVoidFunction vkGetInstanceProcAddr(VkInstance instance, const char* pName) {
  const std::string_view name = pName;
  if (name == "vkAllocateMemory") return reinterpret_cast<PFN_vkVoidFunction>(allocate);
  if (name == "vkQueueSubmit") return reinterpret_cast<PFN_vkVoidFunction>(submit);
  if (name == "vkCmdDispatchIndirect") return reinterpret_cast<PFN_vkVoidFunction>(dispatch);
  if (name == "vkWaitForFences") return reinterpret_cast<PFN_vkVoidFunction>(await);
  return real(kVulkan, "vkGetInstanceProcAddr", vkGetInstanceProcAddr)(instance, pName);
}

// The other functions are found in the loader that this library depends on.
cl_mem clCreateBuffer(cl_context context, cl_mem_flags flags, size_t size, void* host_ptr, cl_int* errcode_ret) {
  if (!fails("memory"))
    return real(kOpenCl, "clCreateBuffer", clCreateBuffer)(context, flags, size, host_ptr, errcode_ret);
  *errcode_ret = CL_MEM_OBJECT_ALLOCATION_FAILURE;
  return nullptr;
}

cl_int clFinish(cl_command_queue command_queue) {
  const cl_int status = real(kOpenCl, "clFinish", clFinish)(command_queue);
  return fails("lost") ? CL_DEVICE_NOT_AVAILABLE : status;
}
}
