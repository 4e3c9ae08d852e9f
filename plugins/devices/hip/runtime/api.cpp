#include "plugins/devices/hip/runtime/api.h"

namespace sol::hip {
namespace {

const char* causeOf(hipError_t status) {
  switch (status) {
    case hipErrorNoDevice:
      return "the driver finds no GPU, this user may not open /dev/kfd, or HIP_VISIBLE_DEVICES hides them all";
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
