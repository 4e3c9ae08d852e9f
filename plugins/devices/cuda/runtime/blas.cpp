#include "plugins/devices/cuda/runtime/api.h"

#ifndef SOL_CUBLASLT

std::unique_ptr<sol::gpu::Blas> sol::cuda::openBlas() { return nullptr; }

#else

#include <cublasLt.h>

#include <atomic>
#include <bit>
#include <filesystem>

namespace sol::cuda {
namespace {

bool succeeds(cublasStatus_t status) { return status == CUBLAS_STATUS_SUCCESS; }

cudaDataType_t typeOf(DType dtype) {
  if (dtype == DType::F32) return CUDA_R_32F;
  return dtype == DType::F16 ? CUDA_R_16F : CUDA_R_16BF;
}

// pip installs NVIDIA's libraries beside the package that this plugin is in, where the loader does not look.
std::vector<std::string> placesOfLibrary() {
  std::vector<std::string> files{"libcublasLt.so.13", "libcublasLt.so.12"};
  Dl_info own{};
  if (dladdr(reinterpret_cast<void*>(&placesOfLibrary), &own) == 0) return files;
  const std::filesystem::path packages = std::filesystem::path(own.dli_fname).parent_path() / "../../..";
  files.push_back(packages / "nvidia/cu13/lib/libcublasLt.so.13");
  files.push_back(packages / "nvidia/cublas/lib/libcublasLt.so.12");
  return files;
}

// cuBLASLt is column-major, so it computes the transpose: C^T = B^T A^T.
class Lt : public gpu::Blas {
 public:
  Lt() {
    if (!succeeds(cublasLtCreate(&handle_))) fail(SOL_UNAVAILABLE, "cuBLASLt cannot start");
  }
  Lt(const Lt&) = delete;
  Lt& operator=(const Lt&) = delete;
  ~Lt() override { cublasLtDestroy(handle_); }

  bool multiply(const gpu::GemmCall& gemm, void* stream) override {
    const auto& [a, b] = gemm.operands;
    // Unless it is told otherwise, it picks kernels that load whole vectors.
    const auto isAligned = [](const void* address) { return std::bit_cast<uintptr_t>(address) % 16 == 0; };
    if (gemm.k == 0 || !isAligned(a.start) || !isAligned(b.start) || !isAligned(gemm.c) || !isAligned(gemm.bias))
      return false;
    const cudaDataType_t type = typeOf(gemm.dtype);
    cublasLtMatrixLayoutOpaque_t first{};
    cublasLtMatrixLayoutOpaque_t second{};
    cublasLtMatrixLayoutOpaque_t result{};
    const auto operand = [&](cublasLtMatrixLayout_t layout, const gpu::GemmCall::Operand& of, int64_t extent) {
      return of.step == 1 ? describe(layout, type, {gemm.k, extent, of.position, of.batch}, gemm.batches)
                          : describe(layout, type, {extent, gemm.k, of.step, of.batch}, gemm.batches);
    };
    cublasLtMatmulDescOpaque_t how{};
    const auto turn = [&](cublasLtMatmulDescAttributes_t which, bool turned) {
      const cublasOperation_t operation = turned ? CUBLAS_OP_T : CUBLAS_OP_N;
      return succeeds(cublasLtMatmulDescSetAttribute(&how, which, &operation, sizeof operation));
    };
    const auto addsBias = [&] {
      const cublasLtEpilogue_t epilogue = CUBLASLT_EPILOGUE_BIAS;
      const void* const pointer = static_cast<const void*>(&gemm.bias);
      return succeeds(
                 cublasLtMatmulDescSetAttribute(&how, CUBLASLT_MATMUL_DESC_EPILOGUE, &epilogue, sizeof epilogue)) &&
             succeeds(
                 cublasLtMatmulDescSetAttribute(&how, CUBLASLT_MATMUL_DESC_BIAS_POINTER, pointer, sizeof gemm.bias));
    };
    const float one = 1;
    const float zero = 0;
    const bool rounds = gemm.rounds && gemm.dtype == DType::F32;
    return operand(&first, b, gemm.n) && operand(&second, a, gemm.m) &&
           describe(&result, typeOf(gemm.result), {gemm.n, gemm.m, gemm.n, gemm.m * gemm.n}, gemm.batches) &&
           succeeds(cublasLtMatmulDescInit_internal(
               &how, sizeof how, rounds ? CUBLAS_COMPUTE_32F_FAST_TF32 : CUBLAS_COMPUTE_32F, CUDA_R_32F)) &&
           turn(CUBLASLT_MATMUL_DESC_TRANSA, b.step == 1) && turn(CUBLASLT_MATMUL_DESC_TRANSB, a.step != 1) &&
           (gemm.bias == nullptr || addsBias()) &&
           succeeds(cublasLtMatmul(handle_, &how, &one, b.start, &first, a.start, &second, &zero, gemm.c, &result,
                                   gemm.c, &result, nullptr, gemm.spare.data(), gemm.spare.size(),
                                   static_cast<CUstream>(stream)));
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

  const gpu::VendorLibrary library{placesOfLibrary(), "SOL_CUBLASLT_LIBRARY", "`pip install nvidia-cublas` adds it"};
  SOL_VENDOR_FUNCTION(cublasLtCreate)
  SOL_VENDOR_FUNCTION(cublasLtDestroy)
  SOL_VENDOR_FUNCTION(cublasLtMatmul)
  SOL_VENDOR_FUNCTION(cublasLtMatmulDescInit_internal)
  SOL_VENDOR_FUNCTION(cublasLtMatmulDescSetAttribute)
  SOL_VENDOR_FUNCTION(cublasLtMatrixLayoutInit_internal)
  SOL_VENDOR_FUNCTION(cublasLtMatrixLayoutSetAttribute)
  cublasLtHandle_t handle_ = nullptr;
};

}  // namespace

std::unique_ptr<gpu::Blas> openBlas() try { return std::make_unique<Lt>(); } catch (const Error& error) {
  static std::atomic_flag told;
  if (!told.test_and_set()) fmt::print(stderr, "sol: SOL's own kernels run in place of cuBLASLt: {}\n", error.what());
  return nullptr;
}

}  // namespace sol::cuda

#endif
