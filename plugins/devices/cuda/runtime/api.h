// The CUDA driver's functions, as libcuda gives them at run time.
#pragma once

#include <cuda.h>

#include "plugins/devices/gpu/runtime/device.h"
#include "plugins/devices/gpu/runtime/vendor_library.h"

namespace sol::cuda {

// clang-format off
#define SOL_CUDA_FUNCTIONS(F) \
  F(cuCtxPopCurrent) F(cuCtxPushCurrent) F(cuCtxSynchronize) F(cuDeviceGet) F(cuDeviceGetAttribute) \
  F(cuDeviceGetCount) F(cuDeviceGetName) F(cuDeviceGetUuid_v2) F(cuDevicePrimaryCtxRetain) F(cuGetErrorString) \
  F(cuEventCreate) F(cuEventDestroy) F(cuEventRecord) F(cuFuncSetAttribute) \
  F(cuGraphAddKernelNode) F(cuGraphCreate) F(cuGraphDestroy) F(cuGraphExecDestroy) F(cuGraphExecKernelNodeSetParams) \
  F(cuGraphInstantiateWithFlags) F(cuGraphLaunch) F(cuInit) F(cuLaunchKernel) F(cuMemAlloc) F(cuMemFree) \
  F(cuMemcpyDtoHAsync) F(cuMemcpyHtoDAsync) F(cuModuleGetFunction) F(cuModuleLoadData) F(cuModuleUnload) \
  F(cuStreamCreate) F(cuStreamDestroy) F(cuStreamIsCapturing) F(cuStreamSynchronize)
// clang-format on

struct Api {
  Api() { check(cuInit(0), "start"); }

  // `action` completes "cannot ...".
  void check(CUresult status, std::string_view action) const;

  const gpu::VendorLibrary library{{"libcuda.so.1"}, "SOL_CUDA_LIBRARY", "install NVIDIA's driver, 525 or later"};
  SOL_CUDA_FUNCTIONS(SOL_VENDOR_FUNCTION)
  // Headers from 12.8 on give this name to a function that older drivers lack.
  CUresult (*elapsedTime)(float* milliseconds, CUevent start, CUevent end) = library.find("cuEventElapsedTime");
};

// A device's primary context, which is the one that frameworks use too.
struct Context {
  const Api& api;
  CUcontext handle;
};

// Makes the context current on this thread for a scope, and then restores the framework's.
class Current {
 public:
  explicit Current(const Context& context)
      : api_(context.api), pushed_(api_.cuCtxPushCurrent(context.handle) == CUDA_SUCCESS) {}
  Current(const Current&) = delete;
  Current& operator=(const Current&) = delete;
  ~Current() {
    if (CUcontext popped = nullptr; pushed_) api_.cuCtxPopCurrent(&popped);
  }

 private:
  const Api& api_;
  bool pushed_;  // If not, the next call says why.
};

// It stays loaded for as long as the process lasts. Unloading would wait for the whole device, and a graph that the
// user has captured may still launch it.
struct Pipeline : gpu::Pipeline {
  Pipeline(const Context& context, const gpu::ProgramCode& program);

  CUfunction function = nullptr;
  unsigned threads;
  unsigned sharedBytes;  // What each launch asks for.
};

std::unique_ptr<gpu::Stream> openStream(const Context& context);
// cuBLASLt, in the current context. Null if it is not installed.
std::unique_ptr<gpu::Blas> openBlas();

}  // namespace sol::cuda
