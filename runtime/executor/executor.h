// The one interpreter of plans. The client, deployed libraries, the tuner and the conformance suite all call it.
//
// It assigns addresses to a stage's buffers and enqueues the stage's steps. Waiting for the queue, and copying tensors
// to and from the device, are left to the caller.
#pragma once

#include <sol/plugin.h>

#include "runtime/executor/sizes.h"

#ifdef __cplusplus
extern "C" {
#endif

// The alignment of each tensor on a device, as vendor libraries require.
enum { SOL_ALIGNMENT = 256 };

// An empty tensor takes room too, because a kernel may read an element of it, which it ignores.
static inline int64_t sol_room_for(int64_t bytes) { return (bytes / SOL_ALIGNMENT + 1) * SOL_ALIGNMENT; }

// An execution context: all the mutable state of a run apart from its tensors. It serves one thread at a time.
typedef struct SolContext SolContext;

// `kernels` is indexed by the plan's kernel numbers. All arguments must outlive the context. Null if out of memory.
SolContext* sol_context_open(const SolPlan* plan, const SolRuntimePlugin* runtime, const SolKernel* const* kernels,
                             SolQueue* queue);
// It releases its arena and its textures through the queue.
void sol_context_close(SolContext* context);

typedef SolStatus (*SolLaunchHook)(void* data, const SolStep* step, const SolLaunch* launch, const SolSink* error);

// Makes a SOL_STEP_CALL. It gets the addresses of the step's buffers, and may change those of the results.
typedef SolStatus (*SolCallHook)(void* data, const SolStep* step, void** buffers, const int64_t* sizes,
                                 const SolSink* error);

// The arguments of one run. All fields but `stage` and `sizes` may be zero.
typedef struct SolRun {
  const SolStage* stage;
  const int64_t* sizes;
  // In the stage's order, and with addresses that kernels can use.
  const SolView* inputs;
  const SolView* outputs;
  // For each buffer, null or an address that overrides any other, such as that of a prepacked weight.
  void* const* placed;
  void* arena;    // At least the stage's arena_bytes. If null, the context uses its own.
  void* scratch;  // As in a SolLaunch.
  // For timing a plan on arbitrary inputs: no condition is read. Each branch runs, and so does a while loop's body,
  // once.
  bool ignores_values;
  SolLaunchHook launch;  // Called in place of the runtime's `launch`, for example to time each kernel.
  void* launch_data;
  // Called between two iterations of a loop, and now and then in a long run of steps. If it returns false, the run ends
  // there and is not complete.
  bool (*goes_on)(void* data);
  void* goes_on_data;
  SolCallHook call;  // Without it, a plan with library calls fails.
  void* call_data;
} SolRun;

// `complete` becomes false, with the outputs unfinished, if one of the plan's checks fails.
SolStatus sol_execute(SolContext* context, const SolRun* run, bool* complete, const SolSink* error);

// Allocates what such a run would, so that the run allocates nothing.
SolStatus sol_context_reserve(SolContext* context, const SolRun* run, const SolSink* error);
// Calls the run's hook once for each launch of its stage, with sizes and without buffers.
SolStatus sol_visit_launches(SolContext* context, const SolRun* run, const SolSink* error);
// A buffer's address in the last run.
void* sol_context_address(const SolContext* context, int32_t buffer);

#ifdef __cplusplus
}
#endif
