// OpenCL 1.2's functions, as the ICD loader gives them at run time.
#pragma once

#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>

#include "plugins/devices/gpu/runtime/device.h"
#include "plugins/devices/gpu/runtime/vendor_library.h"

namespace sol::opencl {

// clang-format off
#define SOL_OPENCL_FUNCTIONS(F) \
  F(BuildProgram) F(CreateBuffer) F(CreateCommandQueue) F(CreateContext) F(CreateImage) F(CreateKernel) \
  F(CreateProgramWithBinary) F(CreateProgramWithSource) F(EnqueueNDRangeKernel) \
  F(EnqueueReadBuffer) F(EnqueueReadImage) F(EnqueueWriteBuffer) F(EnqueueWriteImage) F(Finish) F(GetDeviceIDs) \
  F(GetDeviceInfo) F(GetPlatformIDs) F(GetProgramBuildInfo) F(GetProgramInfo) F(ReleaseCommandQueue) \
  F(ReleaseKernel) F(ReleaseMemObject) F(ReleaseProgram) F(SetKernelArg)
// clang-format on

struct Api {
  template <class T>
  T info(cl_device_id device, cl_device_info what) const {
    T value{};
    GetDeviceInfo(device, what, sizeof value, &value, nullptr);
    return value;
  }
  std::string text(cl_device_id device, cl_device_info what) const;

  const gpu::VendorLibrary library{
      {"libOpenCL.so.1"}, "SOL_OPENCL_LIBRARY", "install the OpenCL ICD loader and a driver"};
#define SOL_DECLARE(name) decltype(&cl##name) name = library.find("cl" #name);  // NOLINT(bugprone-macro-parentheses)
  SOL_OPENCL_FUNCTIONS(SOL_DECLARE)
#undef SOL_DECLARE
};

// `action` completes "cannot ...".
void check(cl_int status, std::string_view action);

std::unique_ptr<gpu::Device> openDevice(const Api& api, cl_device_id id, const gpu::Target& target);

}  // namespace sol::opencl
