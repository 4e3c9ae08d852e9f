#include "runtime/host/batch.h"

#include <stdatomic.h>
#include <string.h>

#include "runtime/host/memory.h"

enum { MOST_LAUNCHES = 2048, MOST_ARGUMENTS = 16384, COUNT_BITS = 40 };

typedef struct Launch {
  SolEntry task;
  void* const* buffers;
  const int64_t* sizes;
} Launch;

// One launch with several tasks, or several in a row with one each, which then count as one task.
typedef struct Phase {
  int begin;
  int end;
  int64_t tasks;
} Phase;

// Work stealing: each thread starts on its own share of a phase's tasks, and then takes from the other shares.
typedef struct Claim {
  // The phase number in the high bits and the count of claimed tasks in the low, so phases need no reset.
  _Alignas(SOL_CACHE_LINE) _Atomic uint64_t state;
} Claim;

// The arrays are large, but only the pages that are touched take memory.
struct SolBatch {
  int threads;
  void (*team)(int, SolMember, void*);
  Claim* claims;
  char* scratch;
  size_t scratch_each;
  int launch_count;
  int phase_count;
  int64_t buffer_count;
  int64_t size_count;
  _Atomic int64_t done;
  Launch launches[MOST_LAUNCHES];
  Phase phases[MOST_LAUNCHES];
  void* buffers[MOST_ARGUMENTS];
  int64_t sizes[MOST_ARGUMENTS];
};

SolHostKernel sol_host_kernel(SolEntry task, SolEntry grid, SolEntry arguments) {
  SolHostKernel kernel = {task, grid, {0, 0}};
  arguments((void*[]){kernel.arguments}, NULL, 0, NULL);
  return kernel;
}

SolBatch* sol_batch_open(int threads, void (*team)(int, SolMember, void*)) {
  SolBatch* batch = malloc(sizeof *batch);
  if (!batch) return NULL;
  memset(batch, 0, __builtin_offsetof(SolBatch, launches));
  batch->threads = threads;
  batch->team = team;
  batch->claims = sol_allocate_aligned(threads * sizeof(Claim));
  if (batch->claims) return batch;
  free(batch);
  return NULL;
}

void sol_batch_close(SolBatch* batch) {
  if (!batch) return;
  free(batch->scratch);
  free(batch->claims);
  free(batch);
}

// Grows the scratch memory, which pending launches have not yet used. Returns the launch's task count, or -1.
static int64_t make_room(SolBatch* batch, const SolHostKernel* kernel, const int64_t* sizes) {
  int64_t answer[2] = {0, 0};
  kernel->grid((void*[]){answer}, sizes, 0, NULL);
  if (answer[0] < 1) return 0;
  const size_t each = (answer[1] / SOL_CACHE_LINE + 1) * SOL_CACHE_LINE;
  if (each <= batch->scratch_each) return answer[0];
  char* scratch = sol_allocate_aligned(each * batch->threads);
  if (!scratch) return -1;
  free(batch->scratch);
  batch->scratch = scratch;
  batch->scratch_each = each;
  return answer[0];
}

bool sol_batch_reserve(SolBatch* batch, const SolHostKernel* kernel, const int64_t* sizes) {
  return make_room(batch, kernel, sizes) >= 0;
}

bool sol_batch_add(SolBatch* batch, const SolHostKernel* kernel, void* const* buffers, const int64_t* sizes) {
  const int64_t tasks = make_room(batch, kernel, sizes);
  if (tasks < 1) return tasks == 0;
  const int64_t buffer_count = kernel->arguments[0];
  const int64_t size_count = kernel->arguments[1];
  const bool waits =
      batch->buffer_count + buffer_count <= MOST_ARGUMENTS && batch->size_count + size_count <= MOST_ARGUMENTS;
  if (waits) {
    buffers = (void* const*)memcpy((void*)(batch->buffers + batch->buffer_count), (const void*)buffers,
                                   buffer_count * sizeof *buffers);
    if (size_count > 0) sizes = memcpy(batch->sizes + batch->size_count, sizes, size_count * sizeof *sizes);
    batch->buffer_count += buffer_count;
    batch->size_count += size_count;
  }
  if (tasks > 1 || batch->phase_count == 0 || batch->phases[batch->phase_count - 1].tasks > 1)
    batch->phases[batch->phase_count++] = (Phase){batch->launch_count, 0, tasks};
  batch->launches[batch->launch_count++] = (Launch){kernel->task, buffers, sizes};
  batch->phases[batch->phase_count - 1].end = batch->launch_count;
  if (!waits || batch->launch_count == MOST_LAUNCHES) sol_batch_run(batch);
  return true;
}

// Claims the next task of a share. Returns -1 if none is left.
static int64_t claim(SolBatch* batch, int phase, int share) {
  const int64_t tasks = batch->phases[phase].tasks;
  const int64_t start = (tasks * share + batch->threads - 1) / batch->threads;
  const uint64_t first = (uint64_t)phase << COUNT_BITS;
  const uint64_t end = first + (tasks * (share + 1) + batch->threads - 1) / batch->threads - start;
  _Atomic uint64_t* state = &batch->claims[share].state;
  for (uint64_t seen = atomic_load_explicit(state, memory_order_relaxed);;) {
    const uint64_t own = seen > first ? seen : first;
    if (own >= end) return -1;
    if (atomic_compare_exchange_weak_explicit(state, &seen, own + 1, memory_order_relaxed, memory_order_relaxed))
      return start + (int64_t)(own - first);
  }
}

static bool has_done(SolBatch* batch, int64_t tasks) {
  return atomic_load_explicit(&batch->done, memory_order_acquire) >= tasks;
}

static void work(void* context, int thread) {
  SolBatch* batch = context;
  void* scratch = batch->scratch + batch->scratch_each * thread;
  int64_t due = 0;
  for (int number = 0; number < batch->phase_count; ++number) {
    const Phase phase = batch->phases[number];
    due += phase.tasks;
    for (int i = 0; i < batch->threads && !has_done(batch, due); ++i) {
      const int share = (thread + i) % batch->threads;
      for (int64_t task = claim(batch, number, share); task >= 0; task = claim(batch, number, share)) {
        for (const Launch* launch = batch->launches + phase.begin; launch < batch->launches + phase.end; ++launch)
          launch->task(launch->buffers, launch->sizes, task, scratch);
        atomic_fetch_add_explicit(&batch->done, 1, memory_order_release);
      }
    }
    for (int spins = 0; !has_done(batch, due);) sol_spin(&spins);
  }
}

void sol_batch_run(SolBatch* batch) {
  if (batch->phase_count == 0) return;
  for (int i = 0; i < batch->threads; ++i) atomic_store_explicit(&batch->claims[i].state, 0, memory_order_relaxed);
  atomic_store_explicit(&batch->done, 0, memory_order_relaxed);
  // All threads or one: an OpenMP runtime ends the threads that a smaller team leaves out.
  batch->team(batch->phase_count > 1 || batch->phases[0].tasks > 1 ? batch->threads : 1, work, batch);
  batch->launch_count = batch->phase_count = 0;
  batch->buffer_count = batch->size_count = 0;
}
