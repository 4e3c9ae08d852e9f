// Level Zero's functions, as its loader gives them at run time.
#pragma once

#include <level_zero/ze_api.h>

#include "plugins/devices/gpu/runtime/device.h"
#include "plugins/devices/gpu/runtime/vendor_library.h"

namespace sol::level_zero {

// clang-format off
#define SOL_LEVEL_ZERO_FUNCTIONS(F) \
  F(zeCommandListAppendBarrier) F(zeCommandListAppendLaunchKernel) F(zeCommandListAppendMemoryCopy) \
  F(zeCommandListClose) F(zeCommandListCreate) F(zeCommandListDestroy) F(zeCommandListReset) F(zeCommandQueueCreate) \
  F(zeCommandQueueDestroy) F(zeCommandQueueExecuteCommandLists) F(zeCommandQueueSynchronize) F(zeContextCreate) \
  F(zeDeviceGet) F(zeDeviceGetCommandQueueGroupProperties) F(zeDeviceGetComputeProperties) \
  F(zeDeviceGetModuleProperties) F(zeDeviceGetProperties) F(zeDriverGet) F(zeDriverGetProperties) F(zeInit) \
  F(zeKernelCreate) F(zeKernelDestroy) F(zeKernelSetArgumentValue) F(zeKernelSetGroupSize) F(zeMemAllocDevice) \
  F(zeMemAllocHost) F(zeMemFree) F(zeModuleBuildLogDestroy) F(zeModuleBuildLogGetString) F(zeModuleCreate) \
  F(zeModuleDestroy) F(zeModuleGetNativeBinary)
// clang-format on

// `action` completes "cannot ...".
void check(ze_result_t status, std::string_view action);

struct Api {
  Api() { check(zeInit(ZE_INIT_FLAG_GPU_ONLY), "start"); }

  const gpu::VendorLibrary library{
      {"libze_loader.so.1"}, "SOL_LEVEL_ZERO_LIBRARY", "install the Level Zero loader and Intel's compute runtime"};
  SOL_LEVEL_ZERO_FUNCTIONS(SOL_VENDOR_FUNCTION)
};

struct Adapter {
  ze_driver_handle_t driver;
  ze_device_handle_t handle;
  uint32_t queueGroup;
  std::string builds;  // For the driver cache's keys: equal for GPUs whose drivers build the same binaries.
};

std::unique_ptr<gpu::Device> openDevice(const Api& api, const Adapter& adapter);

// The context behind a framework's sycl::queue, in which its tensors lie.
ze_context_handle_t contextOf(const void* queue);

}  // namespace sol::level_zero
