#pragma once

#include "runtime/host/memory.h"
#include "sdk/error.h"

namespace sol::cpu {

// For std::free.
inline void* allocateAligned(size_t bytes) {
  void* memory = sol_allocate_aligned(bytes);
  if (memory == nullptr) fail(SOL_UNAVAILABLE, "out of memory: cannot allocate {} bytes", bytes);
  return memory;
}

}  // namespace sol::cpu
