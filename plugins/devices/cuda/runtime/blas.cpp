#include "plugins/devices/cuda/runtime/blas.h"

#ifndef SOL_CUBLASLT

std::unique_ptr<sol::cuda::Blas> sol::cuda::Blas::open() { return nullptr; }

#else

#include <cublasLt.h>

#include <bit>

namespace sol::cuda {
namespace {

// clang-format off
#define SOL_CUBLASLT_FUNCTIONS(F) \
  F(cublasLtCreate) F(cublasLtDestroy) F(cublasLtMatmul) F(cublasLtMatmulDescInit_internal) \
  F(cublasLtMatmulDescSetAttribute) F(cublasLtMatrixLayoutInit_internal) F(cublasLtMatrixLayoutSetAttribute)
// clang-format on

bool succeeds(cublasStatus_t status) { return status == CUBLAS_STATUS_SUCCESS; }

// It thinks in columns, so it computes the transpose: the columns' operand times the rows'.
class Lt : public Blas {
 public:
  Lt() {
    const gpu::VendorLibrary library({"libcublasLt.so.13", "libcublasLt.so.12"}, "SOL_CUBLASLT_LIBRARY", "");
    SOL_CUBLASLT_FUNCTIONS(SOL_FIND_FUNCTION)
    if (!succeeds(cublasLtCreate(&handle_))) fail(SOL_UNAVAILABLE, "cuBLASLt cannot start");
  }
  Lt(const Lt&) = delete;
  Lt& operator=(const Lt&) = delete;
  ~Lt() override { cublasLtDestroy(handle_); }

  bool multiply(const gpu::Multiplication& p, CUstream stream) override {
    const auto& [rows, columns] = p.operands;
    // Unless it is told otherwise, it picks kernels that load whole vectors.
    if (p.depth == 0 || (std::bit_cast<uintptr_t>(rows.start) | std::bit_cast<uintptr_t>(columns.start) |
                         std::bit_cast<uintptr_t>(p.sums)) %
                                16 !=
                            0)
      return false;
    const cudaDataType_t type = p.dtype == DType::F16 ? CUDA_R_16F : p.dtype == DType::BF16 ? CUDA_R_16BF : CUDA_R_32F;
    cublasLtMatrixLayoutOpaque_t a{};
    cublasLtMatrixLayoutOpaque_t b{};
    cublasLtMatrixLayoutOpaque_t sums{};
    const auto operand = [&](cublasLtMatrixLayout_t layout, const gpu::Multiplication::Operand& of, int64_t extent) {
      return of.step == 1 ? describe(layout, type, {p.depth, extent, of.position, of.batch}, p.batches)
                          : describe(layout, type, {extent, p.depth, of.step, of.batch}, p.batches);
    };
    cublasLtMatmulDescOpaque_t how{};
    const auto turn = [&](cublasLtMatmulDescAttributes_t which, bool turned) {
      const cublasOperation_t operation = turned ? CUBLAS_OP_T : CUBLAS_OP_N;
      return succeeds(cublasLtMatmulDescSetAttribute(&how, which, &operation, sizeof operation));
    };
    const float one = 1;
    const float zero = 0;
    const bool rounds = p.rounds && p.dtype == DType::F32;
    return operand(&a, columns, p.columns) && operand(&b, rows, p.rows) &&
           describe(&sums, CUDA_R_32F, {p.columns, p.rows, p.columns, p.rows * p.columns}, p.batches) &&
           succeeds(cublasLtMatmulDescInit_internal(
               &how, sizeof how, rounds ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F)) &&
           turn(CUBLASLT_MATMUL_DESC_TRANSA, columns.step == 1) && turn(CUBLASLT_MATMUL_DESC_TRANSB, rows.step != 1) &&
           succeeds(cublasLtMatmul(handle_, &how, &one, columns.start, &a, rows.start, &b, &zero, p.sums, &sums, p.sums,
                                   &sums, nullptr, p.spare.data(), p.spare.size(), stream));
  }

 private:
  struct Matrix {
    int64_t height;
    int64_t width;
    int64_t pitch;
    int64_t batchStride;
  };

  bool describe(cublasLtMatrixLayout_t layout, cudaDataType_t type, Matrix matrix, int64_t batches) const {
    const auto count = static_cast<int32_t>(batches);
    return matrix.pitch >= matrix.height && matrix.batchStride >= 0 &&
           succeeds(cublasLtMatrixLayoutInit_internal(layout, sizeof *layout, type, matrix.height, matrix.width,
                                                      matrix.pitch)) &&
           succeeds(
               cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_BATCH_COUNT, &count, sizeof count)) &&
           succeeds(cublasLtMatrixLayoutSetAttribute(layout, CUBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
                                                     &matrix.batchStride, sizeof matrix.batchStride));
  }

  SOL_CUBLASLT_FUNCTIONS(SOL_DECLARE_FUNCTION)
  cublasLtHandle_t handle_ = nullptr;
};

}  // namespace

std::unique_ptr<Blas> Blas::open() try { return std::make_unique<Lt>(); } catch (const Error&) {
  return nullptr;
}

}  // namespace sol::cuda

#endif
