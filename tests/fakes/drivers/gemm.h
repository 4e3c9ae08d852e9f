// A vendor's matrix product, by its definition: D = op(A) op(B) + bias, with matrices that lie column by column.
#pragma once

#include "sdk/dtype.h"
#include "tests/fakes/drivers/fake_gpus.h"

namespace sol::testing {

struct Matrix {
  DType dtype;
  int32_t batches;
  int64_t rows;
  int64_t columns;
  int64_t pitch;
  int64_t stride;
  const void* start = nullptr;
  bool turned = false;
};

void multiply(FakeGpus& gpus, Stream& stream, const Matrix& left, const Matrix& right, const Matrix& sums,
              std::span<const char> workspace, const void* bias = nullptr);

}  // namespace sol::testing
