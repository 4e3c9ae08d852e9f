#include "tests/fakes/drivers/gemm.h"

#include <cstring>

#include "ir/core/scalar.h"

namespace sol::testing {
namespace {

size_t offsetIn(const Matrix& matrix, int64_t batch, int64_t row, int64_t column) {
  return (batch * matrix.stride + column * matrix.pitch + row) * bytesOf(matrix.dtype);
}

double elementOf(const Matrix& matrix, int64_t batch, int64_t row, int64_t column) {
  if (matrix.turned) std::swap(row, column);
  uint32_t bits = 0;
  std::memcpy(&bits, static_cast<const char*>(matrix.start) + offsetIn(matrix, batch, row, column),
              bytesOf(matrix.dtype));
  return ir::Scalar::ofBits(matrix.dtype, bits).real;
}

}  // namespace

void multiply(FakeGpus& gpus, Stream& stream, const Matrix& left, const Matrix& right, const Matrix& sums,
              std::span<const char> workspace, const void* bias) {
  const int64_t depth = left.turned ? left.rows : left.columns;
  require((left.turned ? left.columns : left.rows) == sums.rows &&
              (right.turned ? right.rows : right.columns) == sums.columns &&
              (right.turned ? right.columns : right.rows) == depth && left.batches == sums.batches &&
              right.batches == sums.batches && left.dtype == right.dtype &&
              (sums.dtype == DType::F32 || sums.dtype == left.dtype),
          "the matrices do not fit each other");
  for (const Matrix& matrix : {left, right, sums}) require(matrix.pitch >= matrix.rows, "a matrix's columns overlap");
  gpus.note("multiplies");
  stream.work.emplace_back([=, &gpus, card = stream.card] {
    gpus.requireMemory(card, workspace.data(), workspace.size());
    for (const Matrix& matrix : {left, right, sums})
      gpus.requireMemory(card, matrix.start, offsetIn(matrix, matrix.batches - 1, matrix.rows, matrix.columns - 1));
    if (bias != nullptr) gpus.requireMemory(card, bias, sums.rows * bytesOf(sums.dtype));
    auto* const results = static_cast<char*>(const_cast<void*>(sums.start));
    for (int64_t cell = 0; cell < sums.batches * sums.rows * sums.columns; ++cell) {
      const auto [batch, j, i] =
          std::tuple(cell / sums.rows / sums.columns, cell / sums.rows % sums.columns, cell % sums.rows);
      double sum = bias == nullptr ? 0 : elementOf({sums.dtype, 1, sums.rows, 1, sums.rows, 0, bias}, 0, i, 0);
      for (int64_t k = 0; k < depth; ++k) sum += elementOf(left, batch, i, k) * elementOf(right, batch, k, j);
      const uint64_t bits = ir::Scalar::ofReal(sums.dtype, sum).bits(sums.dtype);
      std::memcpy(results + offsetIn(sums, batch, i, j), &bits, bytesOf(sums.dtype));
    }
  });
}

}  // namespace sol::testing
