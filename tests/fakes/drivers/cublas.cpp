// libcublasLt.
#include <cublasLt.h>

#include <bit>

#include "tests/fakes/drivers/cuda.h"
#include "tests/fakes/drivers/gemm.h"

using namespace sol;
using namespace sol::testing;

namespace {

struct Operation {
  cublasOperation_t ofA;
  cublasOperation_t ofB;
  cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_DEFAULT;
  uintptr_t bias = 0;
};

template <class T, class Opaque>
T& inside(Opaque* opaque) {
  static_assert(sizeof(T) <= sizeof(Opaque));
  return *reinterpret_cast<T*>(opaque);
}

template <class T>
void take(T& place, const void* value, size_t bytes) {
  require(bytes == sizeof place, "an attribute has another size");
  std::memcpy(&place, value, bytes);
}

cublasStatus_t serve(const std::function<void()>& body) {
  return nvidia().serve<cublasStatus_t>(
      {CUBLAS_STATUS_ALLOC_FAILED, CUBLAS_STATUS_EXECUTION_FAILED, CUBLAS_STATUS_ARCH_MISMATCH}, body);
}

}  // namespace

// A handle is its GPU's number, plus one.
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return serve([&] { *handle = std::bit_cast<cublasLtHandle_t>(int64_t{currentCard()} + 1); });
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return serve([&] { require(std::bit_cast<int64_t>(handle) == currentCard() + 1, "a handle is of another context"); });
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, size_t /*size*/, cudaDataType type,
                                                 uint64_t rows, uint64_t columns, int64_t pitch) {
  return serve([&] {
    const DType dtype = type == CUDA_R_16F ? DType::F16 : type == CUDA_R_16BF ? DType::BF16 : DType::F32;
    inside<Matrix>(layout) = {dtype, 1, static_cast<int64_t>(rows), static_cast<int64_t>(columns), pitch, 0};
  });
}

cublasStatus_t cublasLtMatrixLayoutSetAttribute(cublasLtMatrixLayout_t layout, cublasLtMatrixLayoutAttribute_t which,
                                                const void* value, size_t bytes) {
  return serve([&] {
    if (which == CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT) return take(inside<Matrix>(layout).batches, value, bytes);
    require(which == CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET, "a layout has an attribute that this library lacks");
    take(inside<Matrix>(layout).stride, value, bytes);
  });
}

cublasStatus_t cublasLtMatmulDescInit_internal(cublasLtMatmulDesc_t operation, size_t /*size*/,
                                               cublasComputeType_t sums, cudaDataType_t scale) {
  return serve([&] {
    require((sums == CUBLAS_COMPUTE_32F || sums == CUBLAS_COMPUTE_32F_FAST_TF32) && scale == CUDA_R_32F,
            "a product is not in float32");
    inside<Operation>(operation) = {CUBLAS_OP_N, CUBLAS_OP_N};
  });
}

// What these two make is never freed. SOL keeps its own on the stack, and only the GPU trial calls them.
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t* layout, cudaDataType type, uint64_t rows,
                                          uint64_t columns, int64_t pitch) {
  *layout = new cublasLtMatrixLayoutOpaque_t{};
  return cublasLtMatrixLayoutInit(*layout, type, rows, columns, pitch);
}

cublasStatus_t cublasLtMatmulDescCreate(cublasLtMatmulDesc_t* operation, cublasComputeType_t sums,
                                        cudaDataType_t scale) {
  *operation = new cublasLtMatmulDescOpaque_t{};
  return cublasLtMatmulDescInit(*operation, sums, scale);
}

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t which,
                                              const void* value, size_t bytes) {
  return serve([&] {
    if (which == CUBLASLT_MATMUL_DESC_EPILOGUE) return take(inside<Operation>(operation).epilogue, value, bytes);
    if (which == CUBLASLT_MATMUL_DESC_BIAS_POINTER) return take(inside<Operation>(operation).bias, value, bytes);
    require(which == CUBLASLT_MATMUL_DESC_TRANSA || which == CUBLASLT_MATMUL_DESC_TRANSB,
            "a product has an attribute that this library lacks");
    take(which == CUBLASLT_MATMUL_DESC_TRANSA ? inside<Operation>(operation).ofA : inside<Operation>(operation).ofB,
         value, bytes);
  });
}

cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t operation, const void* alpha, const void* a,
                              cublasLtMatrixLayout_t ofA, const void* b, cublasLtMatrixLayout_t ofB, const void* beta,
                              const void* /*c*/, cublasLtMatrixLayout_t /*ofC*/, void* d, cublasLtMatrixLayout_t ofD,
                              const cublasLtMatmulAlgo_t* /*algorithm*/, void* workspace, size_t workspaceBytes,
                              cudaStream_t stream) {
  return serve([&] {
    const int card = currentCard();
    const auto placed = [](cublasLtMatrixLayout_t layout, const void* start, cublasOperation_t how) {
      Matrix matrix = inside<Matrix>(layout);
      std::tie(matrix.start, matrix.turned) = std::pair(start, how == CUBLAS_OP_T);
      return matrix;
    };
    require(std::bit_cast<int64_t>(handle) == card + 1, "a handle is of another context");
    require(*static_cast<const float*>(alpha) == 1 && *static_cast<const float*>(beta) == 0, "a product is scaled");
    require(std::bit_cast<uintptr_t>(workspace) % 256 == 0, "a workspace is misaligned");
    const uintptr_t bias = inside<Operation>(operation).bias;
    require((bias != 0) == (inside<Operation>(operation).epilogue == CUBLASLT_EPILOGUE_BIAS),
            "a bias and its epilogue are not both there");
    if (bias != 0) nvidia().note("adds bias");
    multiply(nvidia(), nvidia().streamOf(stream, card), placed(ofA, a, inside<Operation>(operation).ofA),
             placed(ofB, b, inside<Operation>(operation).ofB), placed(ofD, d, CUBLAS_OP_N),
             {static_cast<const char*>(workspace), workspaceBytes}, std::bit_cast<const void*>(bias));
  });
}
