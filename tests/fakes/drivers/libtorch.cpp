// Some functions of libtorch's C interface go straight to cuBLAS, past the stand-ins of tests/support/fake_cuda.py.
// These take their place, and call that module back.
#include <array>
#include <cstdint>

extern "C" {

// Its arguments are tensors, and the bias may be null.
int32_t (*fake_matmul)(void* result, void* a, void* b, void* bias) = nullptr;
// It gets the three tensors, the five lists, `rank`, `transposed` and `groups`, and the places for two gradients.
int32_t (*fake_convolution_backward)(void* const* tensors, const void* const* lists, const int64_t* numbers,
                                     void** const* results) = nullptr;

int32_t aoti_torch_cuda_convolution_backward(void* gradient, void* input, void* weight, const int64_t** /*biasShape*/,
                                             int64_t /*biasRank*/, const int64_t* strides, int64_t rank,
                                             const int64_t* padding, int64_t /*paddings*/, const int64_t* dilations,
                                             int64_t /*count*/, int32_t transposed, const int64_t* outputPadding,
                                             int64_t /*outputPaddings*/, int64_t groups, const int32_t* wanted,
                                             int64_t /*flags*/, void** ofInput, void** ofWeight, void** /*ofBias*/) {
  return fake_convolution_backward(
      std::array{gradient, input, weight}.data(),
      std::array<const void*, 5>{strides, padding, dilations, outputPadding, wanted}.data(),
      std::array<int64_t, 3>{rank, transposed, groups}.data(), std::array{ofInput, ofWeight}.data());
}

int32_t aoti_torch_cuda_mm_out(void* result, void* a, void* b) { return fake_matmul(result, a, b, nullptr); }
int32_t aoti_torch_cuda_bmm_out(void* result, void* a, void* b) { return fake_matmul(result, a, b, nullptr); }

int32_t aoti_torch_cuda_mm_dtype_out(void* result, void* a, void* b, int32_t /*dtype*/) {
  return fake_matmul(result, a, b, nullptr);
}

int32_t aoti_torch_cuda_addmm_out(void* result, void* bias, void* a, void* b, double beta, double alpha) {
  return beta == 1 && alpha == 1 ? fake_matmul(result, a, b, bias) : 1;
}
}
