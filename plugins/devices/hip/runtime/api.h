// HIP's functions, as libamdhip64 gives them at run time.
#pragma once

#include <hip/hip_runtime_api.h>

#include "plugins/devices/common/runtime/device.h"
#include "plugins/devices/common/runtime/vendor_library.h"

namespace sol::hip {

// clang-format off
#define SOL_HIP_FUNCTIONS(F) \
  F(hipDeviceGetPCIBusId) F(hipDeviceSynchronize) F(hipFree) F(hipGetDevice) F(hipGetDeviceCount) \
  F(hipGetDeviceProperties) F(hipGetErrorString) F(hipGetLastError) F(hipMemcpyWithStream) F(hipModuleGetFunction) \
  F(hipModuleLaunchKernel) F(hipModuleLoadData) F(hipModuleUnload) F(hipSetDevice) F(hipStreamCreateWithFlags) \
  F(hipStreamDestroy) F(hipStreamSynchronize)
// clang-format on

struct Api {
  Api();

  // `action` completes "cannot ...".
  void check(hipError_t status, std::string_view action) const;
  // For where nothing can be done about a failure, which the framework must not then take for its own.
  void ignore(hipError_t status) const;

  SOL_HIP_FUNCTIONS(SOL_DECLARE_FUNCTION)
  hipError_t (*hipMalloc)(void** memory, size_t bytes) = nullptr;  // The header overloads it.
};

std::unique_ptr<gpu::Device> openDevice(const Api& api, int index);

}  // namespace sol::hip
