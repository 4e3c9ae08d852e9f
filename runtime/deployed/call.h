// One call of a deployed model: it checks the caller's tensors, picks a plan, copies the tensors if the device has
// memory of its own, and has the executor run the plan.
#pragma once

#include "runtime/deployed/state.h"
#include "runtime/deployed/types.h"

// Device memory that only grows.
typedef struct SolReserve {
  void* memory;
  int64_t bytes;
} SolReserve;

// All that one call changes, apart from the model's state. It serves one thread at a time, for any method.
typedef struct SolWorkspace {
  const SolLoaded* loaded;
  struct SolWorkspace* next;
  SolQueue* queue;
  SolContext** contexts;  // One for each plan.
  SolReserve arena;
  SolReserve copies;  // Of the inputs and outputs.

  // Binding sets the rest.
  const SolMethodRow* method;
  const SolLoadedPlan* plan;
  SolState* state;
  int64_t batch;  // Of the state.
  int64_t* sizes;
  SolView* views;  // The plan's inputs, and then its outputs.
  int64_t (*state_shapes)[SOL_MAX_RANK];
} SolWorkspace;

SolStatus sol_workspace_open(const SolLoaded* loaded, SolWorkspace** workspace, const SolSink* error);
void sol_workspace_close(SolWorkspace* workspace);
// Allocates what each plan needs for its example.
SolStatus sol_workspace_reserve_examples(SolWorkspace* workspace, const SolSink* error);

// Picks the method's plan, and evaluates its sizes. Fails with the input's name if none fits these dtypes and shapes.
SolStatus sol_workspace_bind(SolWorkspace* workspace, const SolMethodRow* method, SolState* state,
                             const SolTensor* inputs, const SolSink* error);

// The rest need a bound workspace. This one sets an output's dtype and shape, and returns the bytes that it needs.
size_t sol_workspace_describe(const SolWorkspace* workspace, int64_t number, SolTensor* output);
// Allocates up front, so that a call at the bound sizes allocates nothing.
SolStatus sol_workspace_reserve(SolWorkspace* workspace, const SolSink* error);
SolStatus sol_workspace_run(SolWorkspace* workspace, const SolTensor* inputs, SolTensor* outputs, const SolSink* error);
