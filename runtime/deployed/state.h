// The tensors that last from call to call in one instance of a deployed model.
//
// Each has two buffers on the device. A call reads one and writes the other, and they are swapped only when the call
// has succeeded, so a failed call leaves the state as it was.
#pragma once

#include "runtime/deployed/loading.h"

typedef struct SolStateTensor {
  void* memory;  // Both buffers.
  int64_t room;  // The bytes of each.
  void* current;
  void* spare;
  int64_t filled;  // How many bytes of `current` hold its value. It is 0 after a reset.
} SolStateTensor;

// It serves one thread at a time.
typedef struct SolState {
  const SolLoaded* loaded;
  SolQueue* queue;  // Only allocates and releases.
  SolStateTensor* tensors;
  int64_t batch;  // The batch size of the tensors that have one. It is 0 until a call has written to one of those.
} SolState;

// Reserves for the examples' batch size. Call sol_state_close after a failure too.
SolStatus sol_state_open(SolState* state, const SolLoaded* loaded, const SolSink* error);
void sol_state_close(SolState* state);
// Each tensor gets its initial value when a call next needs it.
void sol_state_reset(SolState* state);

// Makes room for a tensor of that size. One that has been written since the last reset never grows.
SolStatus sol_state_reserve(SolState* state, int32_t number, int64_t bytes, const SolSink* error);
// The address of a tensor's value, for work that follows on `queue`.
SolStatus sol_state_read(SolState* state, int32_t number, int64_t bytes, SolQueue* queue, void** address,
                         const SolSink* error);
// Makes the `bytes` at `written` the tensor's value. That is one of its two buffers.
void sol_state_commit(SolState* state, int32_t number, void* written, int64_t bytes, int64_t batch);
