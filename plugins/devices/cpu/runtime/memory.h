#pragma once

#include <sys/mman.h>

#include <cstdlib>

#include "sdk/error.h"

namespace sol::cpu {

inline constexpr size_t kCacheLine = 64;

// For std::free.
inline void* allocateAligned(size_t bytes) {
  constexpr size_t kHugePage = 2U << 20U;
  const size_t alignment = bytes >= kHugePage / 8 ? kHugePage : kCacheLine;
  const size_t rounded = (bytes / alignment + 1) * alignment;
  void* memory = std::aligned_alloc(alignment, rounded);
  if (memory == nullptr) fail(SOL_UNAVAILABLE, "out of memory: cannot allocate {} bytes", bytes);
  // Besides sparing the TLB, a huge page spreads evenly over the sets of the L2 cache.
  if (alignment == kHugePage) madvise(memory, rounded, MADV_HUGEPAGE);
  return memory;
}

}  // namespace sol::cpu
