// cuBLASLt's product, by its definition: D = op(A) op(B), with matrices that lie column by column.
#include <cublasLt.h>

#include <bit>

#include "ir/scalar.h"
#include "tests/drivers/cuda.h"

using namespace sol;
using namespace sol::testing;

namespace {

struct Matrix {
  size_t elementBytes() const { return type == CUDA_R_32F ? 4 : 2; }
  size_t offset(int64_t batch, int64_t row, int64_t column) const {
    return (batch * stride + column * pitch + row) * elementBytes();
  }
  float at(const void* start, int64_t batch, int64_t row, int64_t column) const {
    uint32_t bits = 0;
    std::memcpy(&bits, static_cast<const char*>(start) + offset(batch, row, column), elementBytes());
    if (type == CUDA_R_32F) return std::bit_cast<float>(bits);
    return static_cast<float>(ir::Scalar::ofBits(type == CUDA_R_16F ? DType::F16 : DType::BF16, bits).real);
  }

  cudaDataType type;
  int32_t batches;
  int64_t rows;
  int64_t columns;
  int64_t pitch;
  int64_t stride;
};

struct Operation {
  cublasOperation_t ofA;
  cublasOperation_t ofB;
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

// A handle is its card's number, plus one.
cublasStatus_t cublasLtCreate(cublasLtHandle_t* handle) {
  return serve([&] { *handle = std::bit_cast<cublasLtHandle_t>(int64_t{currentCard()} + 1); });
}

cublasStatus_t cublasLtDestroy(cublasLtHandle_t handle) {
  return serve([&] { require(std::bit_cast<int64_t>(handle) == currentCard() + 1, "a handle is of another context"); });
}

cublasStatus_t cublasLtMatrixLayoutInit_internal(cublasLtMatrixLayout_t layout, size_t /*size*/, cudaDataType type,
                                                 uint64_t rows, uint64_t columns, int64_t pitch) {
  return serve([&] {
    require(std::cmp_greater_equal(pitch, rows), "a matrix's columns overlap");
    inside<Matrix>(layout) = {type, 1, static_cast<int64_t>(rows), static_cast<int64_t>(columns), pitch, 0};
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

cublasStatus_t cublasLtMatmulDescSetAttribute(cublasLtMatmulDesc_t operation, cublasLtMatmulDescAttributes_t which,
                                              const void* value, size_t bytes) {
  return serve([&] {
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
    const Matrix left = inside<Matrix>(ofA);
    const Matrix right = inside<Matrix>(ofB);
    const Matrix sums = inside<Matrix>(ofD);
    const bool turnsA = inside<Operation>(operation).ofA == CUBLAS_OP_T;
    const bool turnsB = inside<Operation>(operation).ofB == CUBLAS_OP_T;
    const int64_t depth = turnsA ? left.rows : left.columns;
    require(std::bit_cast<int64_t>(handle) == card + 1, "a handle is of another context");
    require(*static_cast<const float*>(alpha) == 1 && *static_cast<const float*>(beta) == 0, "a product is scaled");
    require((turnsA ? left.columns : left.rows) == sums.rows && (turnsB ? right.rows : right.columns) == sums.columns &&
                (turnsB ? right.columns : right.rows) == depth && left.batches == sums.batches &&
                right.batches == sums.batches && left.type == right.type,
            "the matrices do not fit each other");
    require(std::bit_cast<uintptr_t>(workspace) % 256 == 0, "a workspace is misaligned");
    nvidia().note("multiplies");
    nvidia().streamOf(stream, card).work.emplace_back([=] {
      nvidia().requireMemory(card, workspace, workspaceBytes);
      for (const auto& [start, matrix] : {std::pair(a, left), {b, right}, {d, sums}})
        nvidia().requireMemory(card, start, matrix.offset(matrix.batches - 1, matrix.rows, matrix.columns - 1));
      for (int64_t cell = 0; cell < sums.batches * sums.rows * sums.columns; ++cell) {
        const auto [batch, j, i] =
            std::tuple(cell / sums.rows / sums.columns, cell / sums.rows % sums.columns, cell % sums.rows);
        double sum = 0;
        for (int64_t k = 0; k < depth; ++k)
          sum += left.at(a, batch, turnsA ? k : i, turnsA ? i : k) * right.at(b, batch, turnsB ? j : k, turnsB ? k : j);
        static_cast<float*>(d)[sums.offset(batch, i, j) / sizeof(float)] = static_cast<float>(sum);
      }
    });
  });
}
