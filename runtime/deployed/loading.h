// Brings a deployed model onto its device: its kernels, its weights, and what is prepacked from those.
#pragma once

#include "runtime/deployed/tables.h"
#include "runtime/executor/executor.h"

struct SolOpenOptions;

// A block of device memory that tensors are suballocated from. Drivers' allocations are slow and limited in number.
typedef struct SolBlock SolBlock;

// A model on its device. It is read-only once the weights are loaded.
typedef struct SolLoaded {
  const SolTables* tables;
  const SolTargetRow* target;
  const SolPlan* plan;
  const SolRuntimePlugin* runtime;
  bool own_memory;
  uint32_t device;
  uint32_t threads;
  SolModule* module;
  const SolKernel** kernels;
  void** constants;  // For each buffer, its address if it is a weight or prepacked.
  SolBlock* blocks;  // The memory behind `constants`.
} SolLoaded;

// Maps a plan's input to the index of the model's input, or for a weight to -1 minus the weight's index.
static inline int64_t sol_source_of(const SolLoaded* loaded, int32_t buffer) {
  const int64_t source = SOL_ITEMS(loaded->tables, int64_t, loaded->tables->sources)[buffer];
  return source < loaded->tables->inputs.count ? source : loaded->tables->inputs.count - source - 1;
}

static inline bool sol_is_weight(const SolLoaded* loaded, int32_t buffer) {
  return buffer < sol_forward(loaded->plan)->inputs.count && sol_source_of(loaded, buffer) < 0;
}

// The first of the model's outputs that is this buffer. -1 for none.
int64_t sol_output_of(const SolLoaded* loaded, int32_t buffer);
// Whether a call reads the buffer, or returns it.
bool sol_calls_use(const SolLoaded* loaded, int32_t buffer);

// Picks a target that can run here, and loads its kernels. Call sol_unload after a failure too.
SolStatus sol_load(SolLoaded* loaded, const SolTables* tables, const char* code, const struct SolOpenOptions* options,
                   const SolSink* error);
void sol_unload(SolLoaded* loaded);

// Call sol_release_weights after a failure too.
SolStatus sol_load_weights(SolLoaded* loaded, const char* path, SolQueue* queue, const int64_t* sizes,
                           const SolSink* error);
void sol_release_weights(SolLoaded* loaded, SolQueue* queue);

// Waits for the queue, so that no pending work refers to the caller's memory. Returns the first failure.
SolStatus sol_finish(const SolLoaded* loaded, SolQueue* queue, SolStatus status, const SolSink* error);
