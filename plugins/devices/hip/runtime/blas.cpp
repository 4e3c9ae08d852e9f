#include "plugins/devices/hip/runtime/blas.h"

#ifndef SOL_ROCBLAS

std::unique_ptr<sol::hip::Blas> sol::hip::Blas::open() { return nullptr; }

#else

#include <rocblas/rocblas.h>
#undef rocblas_gemm_strided_batched_ex

namespace sol::hip {
namespace {

// clang-format off
#define SOL_ROCBLAS_FUNCTIONS(F) \
  F(rocblas_create_handle) F(rocblas_destroy_handle) F(rocblas_gemm_strided_batched_ex) F(rocblas_set_atomics_mode) \
  F(rocblas_set_stream) F(rocblas_set_workspace)
// clang-format on

bool succeeds(rocblas_status status) { return status == rocblas_status_success; }

// It thinks in columns, so it computes the transpose: the columns' operand times the rows'.
class RocBlas : public Blas {
 public:
  RocBlas() {
    const gpu::VendorLibrary library({"librocblas.so.5", "librocblas.so.4", "librocblas.so.3", "librocblas.so.0",
                                      "librocblas.so", "/opt/rocm/lib/librocblas.so"},
                                     "SOL_ROCBLAS_LIBRARY", "");
    SOL_ROCBLAS_FUNCTIONS(SOL_FIND_FUNCTION)
    if (!succeeds(rocblas_create_handle(&handle_))) fail(SOL_UNAVAILABLE, "rocBLAS cannot start");
  }
  RocBlas(const RocBlas&) = delete;
  RocBlas& operator=(const RocBlas&) = delete;
  ~RocBlas() override { rocblas_destroy_handle(handle_); }

  bool multiply(const gpu::Multiplication& p, hipStream_t stream) override {
    const auto& [rows, columns] = p.operands;
    // 0 if the operand's columns would overlap.
    const auto pitchOf = [&](const gpu::Multiplication::Operand& of, int64_t extent) {
      const auto [pitch, height] = of.step == 1 ? std::pair(of.position, p.depth) : std::pair(of.step, extent);
      return static_cast<rocblas_int>(pitch >= height && of.batch >= 0 ? pitch : 0);
    };
    const auto [first, second] = std::pair(pitchOf(columns, p.columns), pitchOf(rows, p.rows));
    if (p.depth == 0 || first == 0 || second == 0) return false;
    const rocblas_datatype wide = rocblas_datatype_f32_r;
    const rocblas_datatype type = p.dtype == DType::F16    ? rocblas_datatype_f16_r
                                  : p.dtype == DType::BF16 ? rocblas_datatype_bf16_r
                                                           : wide;
    const auto turn = [](bool turned) { return turned ? rocblas_operation_transpose : rocblas_operation_none; };
    const auto count = [](int64_t size) { return static_cast<rocblas_int>(size); };
    const float one = 1;
    const float zero = 0;
    return succeeds(rocblas_set_atomics_mode(handle_, rocblas_atomics_not_allowed)) &&
           succeeds(rocblas_set_stream(handle_, stream)) &&
           succeeds(rocblas_set_workspace(handle_, p.spare.data(), p.spare.size())) &&
           succeeds(rocblas_gemm_strided_batched_ex(
               handle_, turn(columns.step == 1), turn(rows.step != 1), count(p.columns), count(p.rows), count(p.depth),
               &one, columns.start, type, first, columns.batch, rows.start, type, second, rows.batch, &zero, p.sums,
               wide, count(p.columns), p.rows * p.columns, p.sums, wide, count(p.columns), p.rows * p.columns,
               count(p.batches), wide, rocblas_gemm_algo_standard, 0, 0));
  }

 private:
  SOL_ROCBLAS_FUNCTIONS(SOL_DECLARE_FUNCTION)
  rocblas_handle handle_ = nullptr;
};

}  // namespace

std::unique_ptr<Blas> Blas::open() try { return std::make_unique<RocBlas>(); } catch (const Error&) {
  return nullptr;
}

}  // namespace sol::hip

#endif
