// A batch of CPU kernel launches, which run in order in one parallel region. A launch starts when the tasks before it
// are done. There is no thread barrier, so a thread that is descheduled between tasks delays no other.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "runtime/host/thread_pool.h"

#ifdef __cplusplus
extern "C" {
#endif

// A code object has three such functions for each kernel. The one under the kernel's symbol runs a task. The one with
// SOL_GRID_SUFFIX writes the number of tasks and each one's scratch bytes, as two int64_t, to its only buffer. The one
// with SOL_ARGUMENTS_SUFFIX writes how many buffers and sizes the kernel takes.
typedef void (*SolEntry)(void* const* buffers, const int64_t* sizes, int64_t task, void* scratch);
#define SOL_GRID_SUFFIX "_grid"
#define SOL_ARGUMENTS_SUFFIX "_arguments"

typedef struct SolHostKernel {
  SolEntry task;
  SolEntry grid;
  int64_t arguments[2];  // How many buffers and sizes it takes.
} SolHostKernel;

SolHostKernel sol_host_kernel(SolEntry task, SolEntry grid, SolEntry arguments);

typedef struct SolBatch SolBatch;

// `team` starts the parallel region, with the contract of sol_pool_run. Returns null if out of memory.
SolBatch* sol_batch_open(int threads, void (*team)(int threads, SolMember member, void* context));
void sol_batch_close(SolBatch* batch);
// Both return false if they cannot allocate scratch memory, which is all that they allocate.
bool sol_batch_reserve(SolBatch* batch, const SolHostKernel* kernel, const int64_t* sizes);
bool sol_batch_add(SolBatch* batch, const SolHostKernel* kernel, void* const* buffers, const int64_t* sizes);
// Runs the launches that have been added, and empties the batch.
void sol_batch_run(SolBatch* batch);

#ifdef __cplusplus
}
#endif
