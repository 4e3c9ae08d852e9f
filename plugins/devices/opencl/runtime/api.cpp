#include "plugins/devices/opencl/runtime/api.h"

namespace sol::opencl {
namespace {

constexpr cl_int kNoPlatform = -1001;  // From the ICD loader.

std::string causeOf(cl_int status) {
  switch (status) {
    case kNoPlatform: return "no OpenCL driver is installed";
    case CL_MEM_OBJECT_ALLOCATION_FAILURE: return "the device has too little memory";
    case CL_OUT_OF_HOST_MEMORY: return "the host has too little memory";
    // Drivers have no better word for a reset.
    case CL_OUT_OF_RESOURCES: return "the device is out of resources, or was lost";
    case CL_DEVICE_NOT_AVAILABLE:
    case CL_INVALID_COMMAND_QUEUE: return "the device was lost, or is another program's";
    case CL_INVALID_WORK_GROUP_SIZE: return "a kernel's workgroup needs more registers than the device has";
    default: return fmt::format("error {}", status);
  }
}

}  // namespace

void check(cl_int status, std::string_view action) {
  if (status != CL_SUCCESS) fail(SOL_UNAVAILABLE, "OpenCL cannot {}: {}", action, causeOf(status));
}

std::string Api::text(cl_device_id device, cl_device_info what) const {
  size_t bytes = 0;
  GetDeviceInfo(device, what, 0, nullptr, &bytes);
  std::string value(bytes, '\0');
  GetDeviceInfo(device, what, bytes, value.data(), nullptr);
  return value.substr(0, value.find('\0'));
}

}  // namespace sol::opencl
