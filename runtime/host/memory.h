#pragma once

#include <stdlib.h>
#include <sys/mman.h>

enum { SOL_CACHE_LINE = 64, SOL_HUGE_PAGE = 2 << 20 };

// Release the result with free(). Returns null if out of memory.
static inline void* sol_allocate_aligned(size_t bytes) {
  const size_t alignment = bytes >= SOL_HUGE_PAGE / 8 ? SOL_HUGE_PAGE : SOL_CACHE_LINE;
  const size_t rounded = (bytes / alignment + 1) * alignment;
  void* memory = aligned_alloc(alignment, rounded);
  // Besides sparing the TLB, a huge page spreads evenly over the sets of the L2 cache.
  if (memory && alignment == SOL_HUGE_PAGE) madvise(memory, rounded, MADV_HUGEPAGE);
  return memory;
}
