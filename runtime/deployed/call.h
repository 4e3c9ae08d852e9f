// One call of a deployed model: it checks the caller's tensors, copies them if the device has memory of its own, and
// has the executor run the plan.
#pragma once

#include "runtime/deployed/loading.h"

struct SolTensor;

// The mutable state of one call. It serves one thread at a time.
typedef struct SolWorkspace {
  const SolLoaded* loaded;
  struct SolWorkspace* next;
  SolQueue* queue;
  SolContext* context;
  int64_t* sizes;
  SolView* views;  // The plan's inputs, and then its outputs.
  void* copies;    // Device memory for copies of the inputs and outputs.
  int64_t copies_bytes;
} SolWorkspace;

SolStatus sol_workspace_open(const SolLoaded* loaded, SolWorkspace** workspace, const SolSink* error);
void sol_workspace_close(SolWorkspace* workspace);

// Evaluates the plan's sizes. Fails with the input's name if the plan does not fit these dtypes and shapes.
SolStatus sol_workspace_bind(SolWorkspace* workspace, const struct SolTensor* inputs, const SolSink* error);

// The rest need a bound workspace. This one sets an output's dtype and shape, and returns the bytes that it needs.
size_t sol_workspace_describe(const SolWorkspace* workspace, int64_t number, struct SolTensor* output);
// Allocates up front, so that a call at the bound sizes allocates nothing.
SolStatus sol_workspace_reserve(SolWorkspace* workspace, const SolSink* error);
SolStatus sol_workspace_run(SolWorkspace* workspace, const struct SolTensor* inputs, struct SolTensor* outputs,
                            const SolSink* error);
