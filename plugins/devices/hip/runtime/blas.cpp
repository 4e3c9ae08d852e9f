#include "plugins/devices/hip/runtime/api.h"

#ifndef SOL_ROCBLAS

std::unique_ptr<sol::gpu::Blas> sol::hip::openBlas() { return nullptr; }

#else

#include <rocblas/rocblas.h>
#undef rocblas_gemm_strided_batched_ex

namespace sol::hip {
namespace {

bool succeeds(rocblas_status status) { return status == rocblas_status_success; }

// rocBLAS is column-major, so it computes the transpose: C^T = B^T A^T.
class RocBlas : public gpu::Blas {
 public:
  RocBlas() {
    if (!succeeds(rocblas_create_handle(&handle_))) fail(SOL_UNAVAILABLE, "rocBLAS cannot start");
  }
  RocBlas(const RocBlas&) = delete;
  RocBlas& operator=(const RocBlas&) = delete;
  ~RocBlas() override { rocblas_destroy_handle(handle_); }

  bool multiply(const gpu::GemmCall& gemm, void* stream) override {
    const auto& [a, b] = gemm.operands;
    // 0 if the operand's columns would overlap.
    const auto pitchOf = [&](const gpu::GemmCall::Operand& of, int64_t extent) {
      const auto [pitch, height] = of.step == 1 ? std::pair(of.position, gemm.k) : std::pair(of.step, extent);
      return static_cast<rocblas_int>(pitch >= height && of.batch >= 0 ? pitch : 0);
    };
    const auto [first, second] = std::pair(pitchOf(b, gemm.n), pitchOf(a, gemm.m));
    if (gemm.k == 0 || first == 0 || second == 0) return false;
    const rocblas_datatype wide = rocblas_datatype_f32_r;
    const rocblas_datatype type = gemm.dtype == DType::F16    ? rocblas_datatype_f16_r
                                  : gemm.dtype == DType::BF16 ? rocblas_datatype_bf16_r
                                                              : wide;
    const auto turn = [](bool turned) { return turned ? rocblas_operation_transpose : rocblas_operation_none; };
    const auto count = [](int64_t size) { return static_cast<rocblas_int>(size); };
    const float one = 1;
    const float zero = 0;
    return succeeds(rocblas_set_atomics_mode(handle_, rocblas_atomics_not_allowed)) &&
           succeeds(rocblas_set_stream(handle_, static_cast<hipStream_t>(stream))) &&
           succeeds(rocblas_set_workspace(handle_, gemm.spare.data(), gemm.spare.size())) &&
           succeeds(rocblas_gemm_strided_batched_ex(handle_, turn(b.step == 1), turn(a.step != 1), count(gemm.n),
                                                    count(gemm.m), count(gemm.k), &one, b.start, type, first, b.batch,
                                                    a.start, type, second, a.batch, &zero, gemm.c, wide, count(gemm.n),
                                                    gemm.m * gemm.n, gemm.c, wide, count(gemm.n), gemm.m * gemm.n,
                                                    count(gemm.batches), wide, rocblas_gemm_algo_standard, 0, 0));
  }

 private:
  const gpu::VendorLibrary library{{"librocblas.so.5", "librocblas.so.4", "librocblas.so.3", "librocblas.so.0",
                                    "librocblas.so", "/opt/rocm/lib/librocblas.so"},
                                   "SOL_ROCBLAS_LIBRARY",
                                   ""};
  SOL_VENDOR_FUNCTION(rocblas_create_handle)
  SOL_VENDOR_FUNCTION(rocblas_destroy_handle)
  SOL_VENDOR_FUNCTION(rocblas_gemm_strided_batched_ex)
  SOL_VENDOR_FUNCTION(rocblas_set_atomics_mode)
  SOL_VENDOR_FUNCTION(rocblas_set_stream)
  SOL_VENDOR_FUNCTION(rocblas_set_workspace)
  rocblas_handle handle_ = nullptr;
};

}  // namespace

std::unique_ptr<gpu::Blas> openBlas() try { return std::make_unique<RocBlas>(); } catch (const Error&) {
  return nullptr;
}

}  // namespace sol::hip

#endif
