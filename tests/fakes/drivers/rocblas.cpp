// librocblas.
#include <rocblas/rocblas.h>
#undef rocblas_gemm_strided_batched_ex

#include "tests/fakes/drivers/gemm.h"
#include "tests/fakes/drivers/hip.h"

using namespace sol;
using namespace sol::testing;

namespace {

struct Handle {
  int card;
  hipStream_t stream = nullptr;
  std::span<const char> workspace;
  bool atomics = true;
};

rocblas_status serve(const std::function<void()>& body) {
  return amd().serve<rocblas_status>(
      {rocblas_status_memory_error, rocblas_status_internal_error, rocblas_status_not_implemented}, body);
}

Handle& own(rocblas_handle handle) {
  auto& found = *reinterpret_cast<Handle*>(handle);
  require(found.card == amdCard(), "a handle is of another device");
  return found;
}

Matrix matrixOf(const void* start, rocblas_datatype type, rocblas_operation operation, int rows, int columns, int pitch,
                int64_t stride, int batches) {
  const bool turned = operation == rocblas_operation_transpose;
  if (turned) std::swap(rows, columns);
  const DType dtype = type == rocblas_datatype_f16_r    ? DType::F16
                      : type == rocblas_datatype_bf16_r ? DType::BF16
                                                        : DType::F32;
  return {dtype, batches, rows, columns, pitch, stride, start, turned};
}

}  // namespace

rocblas_status rocblas_create_handle(rocblas_handle* handle) {
  return serve([&] { *handle = reinterpret_cast<rocblas_handle>(new Handle{amdCard()}); });
}

rocblas_status rocblas_destroy_handle(rocblas_handle handle) {
  return serve([&] { delete &own(handle); });
}

rocblas_status rocblas_set_atomics_mode(rocblas_handle handle, rocblas_atomics_mode mode) {
  return serve([&] { own(handle).atomics = mode == rocblas_atomics_allowed; });
}

rocblas_status rocblas_set_stream(rocblas_handle handle, hipStream_t stream) {
  return serve([&] { own(handle).stream = stream; });
}

rocblas_status rocblas_set_workspace(rocblas_handle handle, void* start, size_t bytes) {
  return serve([&] { own(handle).workspace = {static_cast<const char*>(start), bytes}; });
}

rocblas_status rocblas_gemm_strided_batched_ex(
    rocblas_handle handle, rocblas_operation ofA, rocblas_operation ofB, rocblas_int m, rocblas_int n, rocblas_int k,
    const void* alpha, const void* a, rocblas_datatype typeA, rocblas_int pitchA, rocblas_stride strideA, const void* b,
    rocblas_datatype typeB, rocblas_int pitchB, rocblas_stride strideB, const void* beta, const void* c,
    rocblas_datatype typeC, rocblas_int pitchC, rocblas_stride strideC, void* d, rocblas_datatype typeD,
    rocblas_int pitchD, rocblas_stride strideD, rocblas_int batches, rocblas_datatype sums,
    rocblas_gemm_algo /*algorithm*/, int32_t /*solution*/, uint32_t /*flags*/) {
  return serve([&] {
    require(!own(handle).atomics, "a product may sum in any order");
    require(*static_cast<const float*>(alpha) == 1 && *static_cast<const float*>(beta) == 0, "a product is scaled");
    require(c == d && typeC == typeD && pitchC == pitchD && strideC == strideD && sums == rocblas_datatype_f32_r,
            "a product is not in place, or not in float32");
    multiply(amd(), amd().streamOf(own(handle).stream, amdCard()),
             matrixOf(a, typeA, ofA, m, k, pitchA, strideA, batches),
             matrixOf(b, typeB, ofB, k, n, pitchB, strideB, batches),
             matrixOf(d, typeD, rocblas_operation_none, m, n, pitchD, strideD, batches), own(handle).workspace);
  });
}
