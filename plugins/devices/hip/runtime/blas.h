#pragma once

#include "plugins/devices/hip/runtime/api.h"

namespace sol::hip {

// rocBLAS, on the thread's device.
class Blas {
 public:
  // Null if it is not installed.
  static std::unique_ptr<Blas> open();
  virtual ~Blas() = default;

  // False if it declines.
  virtual bool multiply(const gpu::Multiplication& product, hipStream_t stream) = 0;
};

}  // namespace sol::hip
