// HIP's functions, as libamdhip64 gives them at run time.
#pragma once

#include <hip/hip_runtime_api.h>

#include "plugins/devices/gpu/runtime/device.h"
#include "plugins/devices/gpu/runtime/vendor_library.h"

namespace sol::hip {

// clang-format off
#define SOL_HIP_FUNCTIONS(F) \
  F(hipDeviceGetPCIBusId) F(hipDeviceSynchronize) F(hipFree) F(hipGetDevice) F(hipGetDeviceCount) \
  F(hipGetDeviceProperties) F(hipGetErrorString) F(hipGetLastError) F(hipMemcpyWithStream) F(hipModuleGetFunction) \
  F(hipModuleLaunchKernel) F(hipModuleLoadData) F(hipModuleUnload) F(hipSetDevice) F(hipStreamCreateWithFlags) \
  F(hipStreamDestroy) F(hipStreamSynchronize)
// clang-format on

struct Api {
  // `action` completes "cannot ...".
  void check(hipError_t status, std::string_view action) const;
  // Clears a failure that nothing can be done about, so that the framework does not take it for its own.
  void ignore(hipError_t status) const;

  // PyTorch brings a copy of its own, which is the one to share a process with.
  const gpu::VendorLibrary library{
      {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so", "/opt/rocm/lib/libamdhip64.so"},
      "SOL_HIP_LIBRARY",
      "install ROCm's HIP runtime"};
  SOL_HIP_FUNCTIONS(SOL_VENDOR_FUNCTION)
  hipError_t (*hipMalloc)(void** memory, size_t bytes) = library.find("hipMalloc");  // The header overloads it.
};

std::unique_ptr<gpu::Device> openDevice(const Api& api, int index);
// rocBLAS, on the thread's device. Null if it is not installed.
std::unique_ptr<gpu::Blas> openBlas();

}  // namespace sol::hip
