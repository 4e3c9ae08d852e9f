// cuDNN's search for a convolution's algorithm. It checks the descriptors, and says that each takes a microsecond.
#include <cudnn.h>

#include "tests/drivers/cuda.h"

using namespace sol::testing;

struct cudnnTensorStruct {
  cudnnDataType_t type;
  cudnnTensorFormat_t format;
  std::array<int, 4> sizes;
};
struct cudnnFilterStruct : cudnnTensorStruct {};
struct cudnnConvolutionStruct {
  std::array<int, 2> padding;
};
struct cudnnContext {
  int card;
};

namespace {

cudnnStatus_t serve(const std::function<void()>& body) {
  return nvidia().serve<cudnnStatus_t>(
      {CUDNN_STATUS_ALLOC_FAILED, CUDNN_STATUS_EXECUTION_FAILED, CUDNN_STATUS_ARCH_MISMATCH}, body);
}

template <class Object>
cudnnStatus_t create(Object** place) {
  return serve([&] { *place = new Object{}; });
}

}  // namespace

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  return serve([&] { *handle = new cudnnContext{currentCard()}; });
}
cudnnStatus_t cudnnCreateTensorDescriptor(cudnnTensorDescriptor_t* tensor) { return create(tensor); }
cudnnStatus_t cudnnCreateFilterDescriptor(cudnnFilterDescriptor_t* filter) { return create(filter); }
cudnnStatus_t cudnnCreateConvolutionDescriptor(cudnnConvolutionDescriptor_t* how) { return create(how); }

cudnnStatus_t cudnnSetTensor4dDescriptor(cudnnTensorDescriptor_t tensor, cudnnTensorFormat_t format,
                                         cudnnDataType_t type, int n, int c, int h, int w) {
  return serve([&] { *tensor = {type, format, {n, c, h, w}}; });
}

cudnnStatus_t cudnnSetFilter4dDescriptor(cudnnFilterDescriptor_t filter, cudnnDataType_t type,
                                         cudnnTensorFormat_t format, int k, int c, int h, int w) {
  return serve([&] { *filter = {{type, format, {k, c, h, w}}}; });
}

cudnnStatus_t cudnnSetConvolution2dDescriptor(cudnnConvolutionDescriptor_t how, int above, int left, int down,
                                              int across, int rowGap, int columnGap, cudnnConvolutionMode_t mode,
                                              cudnnDataType_t sums) {
  return serve([&] {
    require(down * across * rowGap * columnGap == 1 && mode == CUDNN_CROSS_CORRELATION && sums == CUDNN_DATA_FLOAT,
            "a convolution is not a plain one");
    how->padding = {above, left};
  });
}

cudnnStatus_t cudnnSetConvolutionMathType(cudnnConvolutionDescriptor_t /*how*/, cudnnMathType_t math) {
  return serve([&] { nvidia().note(math == CUDNN_FMA_MATH ? "convolves exactly" : "convolves on tensor cores"); });
}

cudnnStatus_t cudnnFindConvolutionForwardAlgorithm(cudnnHandle_t handle, cudnnTensorDescriptor_t x,
                                                   cudnnFilterDescriptor_t weights, cudnnConvolutionDescriptor_t how,
                                                   cudnnTensorDescriptor_t y, int wanted, int* count,
                                                   cudnnConvolutionFwdAlgoPerf_t* found) {
  return serve([&] {
    const auto side = [&](int i) { return x->sizes.at(2 + i) + 2 * how->padding.at(i) - weights->sizes.at(2 + i) + 1; };
    require(handle->card == currentCard() && wanted > 0, "a handle is of another context");
    require(x->type == weights->type && x->format == weights->format && x->sizes[1] == weights->sizes[1] &&
                y->sizes == std::array{x->sizes[0], weights->sizes[0], side(0), side(1)},
            "the tensors do not fit each other");
    *count = 1;
    *found = {.status = CUDNN_STATUS_SUCCESS, .time = 1e-3F};
  });
}
