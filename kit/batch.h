// A processor's launches, which run in order in one parallel region. A launch starts when the tasks before it are done,
// and waits for no thread as such. So a thread that has lost its core between tasks holds nobody up.
#pragma once

#include <stdbool.h>
#include <stdint.h>

#include "kit/pool.h"

#ifdef __cplusplus
extern "C" {
#endif

// An image has three such functions for each kernel. The one under the kernel's symbol runs a task. The one with
// SOL_GRID_SUFFIX writes the number of tasks and each one's scratch bytes, as two int64_t, to its only buffer. The one
// with SOL_ARGUMENTS_SUFFIX, which older images lack, writes how many buffers and sizes the kernel takes.
typedef void (*SolEntry)(void* const* buffers, const int64_t* sizes, int64_t task, void* scratch);
#define SOL_GRID_SUFFIX "_grid"
#define SOL_ARGUMENTS_SUFFIX "_arguments"

typedef struct SolHostKernel {
  SolEntry task;
  SolEntry grid;
  int64_t arguments[2];  // Both 0 if they are not known. Its launches then cannot wait.
} SolHostKernel;

// `arguments` may be null.
SolHostKernel sol_host_kernel(SolEntry task, SolEntry grid, SolEntry arguments);

typedef struct SolBatch SolBatch;

// `team` is like sol_pool_run. Null if there is too little memory.
SolBatch* sol_batch_open(int threads, void (*team)(int threads, SolMember member, void* context));
void sol_batch_close(SolBatch* batch);
// Both are false if there is too little scratch memory, which is all that they allocate.
bool sol_batch_reserve(SolBatch* batch, const SolHostKernel* kernel, const int64_t* sizes);
bool sol_batch_add(SolBatch* batch, const SolHostKernel* kernel, void* const* buffers, const int64_t* sizes);
// Runs what has been added, and forgets it.
void sol_batch_run(SolBatch* batch);

#ifdef __cplusplus
}
#endif
