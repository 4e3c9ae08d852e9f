#include "plugins/devices/hip/runtime/api.h"

namespace sol::hip {
namespace {

const char* causeOf(hipError_t status) {
  switch (status) {
    case hipErrorNoDevice:
      return "the driver finds no card, this user may not open /dev/kfd, or HIP_VISIBLE_DEVICES hides them all";
    case hipErrorOutOfMemory: return "the device has too little memory";
    case hipErrorInvalidImage:
    case hipErrorNoBinaryForGpu: return "the plan was compiled for another device";
    case hipErrorECCNotCorrectable:
    case hipErrorIllegalAddress:
    case hipErrorLaunchFailure:
    case hipErrorLaunchTimeOut: return "the device was lost to this process";
    default: return "the driver refuses";
  }
}

}  // namespace

// PyTorch brings a copy of its own, which is the one to share a process with.
Api::Api() {
  const gpu::VendorLibrary library(
      {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so.5", "libamdhip64.so", "/opt/rocm/lib/libamdhip64.so"},
      "SOL_HIP_LIBRARY", "install ROCm's HIP runtime");
  SOL_HIP_FUNCTIONS(SOL_FIND_FUNCTION)
  SOL_FIND_FUNCTION(hipMalloc)
}

void Api::ignore(hipError_t status) const {
  if (status != hipSuccess) std::ignore = hipGetLastError();
}

void Api::check(hipError_t status, std::string_view action) const {
  if (status == hipSuccess) return;
  ignore(status);
  fail(SOL_UNAVAILABLE, "HIP cannot {}: {} ({}, error {})", action, causeOf(status), hipGetErrorString(status),
       static_cast<int>(status));
}

}  // namespace sol::hip
