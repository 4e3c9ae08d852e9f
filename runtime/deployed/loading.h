// Brings a deployed model onto its device: its kernels, its weights, and what is prepacked from those.
#pragma once

#include "runtime/deployed/tables.h"
#include "runtime/executor/executor.h"

struct SolOpenOptions;

// A block of device memory that tensors are suballocated from. Drivers' allocations are slow and limited in number.
typedef struct SolBlock SolBlock;

typedef struct SolLoadedPlan {
  const SolPlanRow* row;
  const SolPlan* plan;
  const SolRole* roles;
  SolModule* module;
  const SolKernel** kernels;
  void** constants;  // For each buffer, its address if it is a weight or prepacked.
} SolLoadedPlan;

// A model on its device. It is read-only once the weights are loaded.
typedef struct SolLoaded {
  const SolTables* tables;
  const SolTargetRow* target;
  const SolRuntimePlugin* runtime;
  bool own_memory;
  uint32_t device;
  uint32_t threads;
  SolLoadedPlan* plans;
  int64_t plan_count;
  SolBlock* blocks;       // The memory behind the plans' constants.
  void** initial_values;  // In host memory, for each tensor of the state. Null stands for zeros.
} SolLoaded;

// Picks a target that can run here, and loads its kernels. Call sol_unload after a failure too.
SolStatus sol_load(SolLoaded* loaded, const SolTables* tables, const char* code, const struct SolOpenOptions* options,
                   const SolSink* error);
void sol_unload(SolLoaded* loaded);

// Call sol_release_weights after a failure too.
SolStatus sol_load_weights(SolLoaded* loaded, const char* path, SolQueue* queue, const SolSink* error);
void sol_release_weights(SolLoaded* loaded, SolQueue* queue);

// Waits for the queue, so that no pending work refers to the caller's memory. Returns the first failure.
SolStatus sol_finish(const SolLoaded* loaded, SolQueue* queue, SolStatus status, const SolSink* error);
