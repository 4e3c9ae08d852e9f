#pragma once

#include "plugins/devices/cuda/runtime/api.h"

namespace sol::cuda {

// cuBLASLt, in the current context.
class Blas {
 public:
  // Null if it is not installed.
  static std::unique_ptr<Blas> open();
  virtual ~Blas() = default;

  // False if it declines.
  virtual bool multiply(const gpu::Multiplication& product, CUstream stream) = 0;
};

}  // namespace sol::cuda
