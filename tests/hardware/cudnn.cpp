#include "tests/hardware/cudnn.h"

#include <cuda.h>
#include <cudnn.h>

#include "plugins/devices/common/runtime/vendor_library.h"

namespace sol::testing {
namespace {

// clang-format off
#define SOL_DRIVER_FUNCTIONS(F) F(cuCtxPopCurrent) F(cuCtxPushCurrent) F(cuDeviceGet) F(cuDevicePrimaryCtxRetain)
#define SOL_CUDNN_FUNCTIONS(F) \
  F(cudnnCreate) F(cudnnCreateConvolutionDescriptor) F(cudnnCreateFilterDescriptor) F(cudnnCreateTensorDescriptor) \
  F(cudnnFindConvolutionForwardAlgorithm) F(cudnnSetConvolution2dDescriptor) F(cudnnSetConvolutionMathType) \
  F(cudnnSetFilter4dDescriptor) F(cudnnSetTensor4dDescriptor)
// clang-format on

// What it makes lasts until the program ends, which is soon.
struct Cudnn {
  Cudnn() {
    {
      const gpu::VendorLibrary library({"libcuda.so.1"}, "SOL_CUDA_LIBRARY", "");
      SOL_DRIVER_FUNCTIONS(SOL_FIND_FUNCTION)
    }
    const gpu::VendorLibrary library({"libcudnn.so.9"}, "SOL_CUDNN_LIBRARY", "");
    SOL_CUDNN_FUNCTIONS(SOL_FIND_FUNCTION)
  }

  double secondsFor(const Convolution& p) const {
    const cudnnDataType_t type = p.dtype == DType::F16 ? CUDNN_DATA_HALF : CUDNN_DATA_FLOAT;
    const cudnnMathType_t math = p.dtype == DType::F16 || p.rounds ? CUDNN_TENSOR_OP_MATH : CUDNN_FMA_MATH;
    cudnnHandle_t handle = nullptr;
    cudnnTensorDescriptor_t picture = nullptr;
    cudnnFilterDescriptor_t weights = nullptr;
    cudnnConvolutionDescriptor_t how = nullptr;
    std::array<cudnnConvolutionFwdAlgoPerf_t, 2 * size_t{CUDNN_CONVOLUTION_FWD_ALGO_COUNT}> found{};
    int count = 0;
    const auto fails = [](cudnnStatus_t status) { return status != CUDNN_STATUS_SUCCESS; };
    if (fails(cudnnCreate(&handle)) || fails(cudnnCreateTensorDescriptor(&picture)) ||
        fails(cudnnCreateFilterDescriptor(&weights)) || fails(cudnnCreateConvolutionDescriptor(&how)) ||
        fails(cudnnSetTensor4dDescriptor(picture, CUDNN_TENSOR_NHWC, type, p.batch, p.channels, p.side, p.side)) ||
        fails(cudnnSetFilter4dDescriptor(weights, type, CUDNN_TENSOR_NHWC, p.channels, p.channels, 3, 3)) ||
        fails(cudnnSetConvolution2dDescriptor(how, 1, 1, 1, 1, 1, 1, CUDNN_CROSS_CORRELATION, CUDNN_DATA_FLOAT)) ||
        fails(cudnnSetConvolutionMathType(how, math)) ||
        fails(cudnnFindConvolutionForwardAlgorithm(handle, picture, weights, how, picture, found.size(), &count,
                                                   found.data())))
      return 0;
    // The fastest comes first, in milliseconds.
    return count > 0 && !fails(found[0].status) ? found[0].time / 1e3 : 0;
  }

  SOL_DRIVER_FUNCTIONS(SOL_DECLARE_FUNCTION)
  SOL_CUDNN_FUNCTIONS(SOL_DECLARE_FUNCTION)
};

}  // namespace

double secondsInCudnn(const Convolution& problem, int index) try {
  const Cudnn api;
  CUdevice device = 0;
  CUcontext context = nullptr;
  if (api.cuDeviceGet(&device, index) != CUDA_SUCCESS ||
      api.cuDevicePrimaryCtxRetain(&context, device) != CUDA_SUCCESS || api.cuCtxPushCurrent(context) != CUDA_SUCCESS)
    return 0;
  const double seconds = api.secondsFor(problem);
  api.cuCtxPopCurrent(&context);
  return seconds;
} catch (const Error&) {
  return 0;
}

}  // namespace sol::testing
