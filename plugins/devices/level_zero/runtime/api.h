// Level Zero's functions, as its loader gives them at run time.
#pragma once

#include <level_zero/ze_api.h>

#include "plugins/devices/common/runtime/device.h"
#include "plugins/devices/common/runtime/vendor_library.h"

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

struct Api {
  Api();

  SOL_LEVEL_ZERO_FUNCTIONS(SOL_DECLARE_FUNCTION)
};

// `action` completes "cannot ...".
void check(ze_result_t status, std::string_view action);

struct Card {
  ze_driver_handle_t driver;
  ze_device_handle_t handle;
  uint32_t queueGroup;
  std::string builds;  // Equal for cards whose driver builds the same from a program.
};

std::unique_ptr<gpu::Device> openDevice(const Api& api, const Card& card);

}  // namespace sol::level_zero
