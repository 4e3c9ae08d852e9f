// A thread pool for processes without OpenMP. Its threads last as long as the process; a forked child starts its own.
#pragma once

#include <sched.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef void (*SolMember)(void* context, int thread);

// Calls `member` on up to `threads` threads at once, each with its own number from 0, and waits for all. Fewer may take
// part, down to the caller alone while the pool serves another, so members must share out the work among themselves.
void sol_pool_run(int threads, SolMember member, void* context);

// One iteration of a spin wait. Start with `spins` at 0. After some microseconds it yields the core, in case the
// awaited thread needs it.
static inline void sol_spin(int* spins) {
  if (*spins == 500) {
    sched_yield();
    return;
  }
  ++*spins;
#ifdef __x86_64__
  __builtin_ia32_pause();
#endif
}

#ifdef __cplusplus
}
#endif
