#include "runtime/deployed/state.h"

#include <stdlib.h>

#include "runtime/executor/failure.h"

static const SolStateRow* row_of(const SolState* state, int32_t number) {
  return SOL_ITEMS(state->loaded->tables, SolStateRow, state->loaded->tables->state) + number;
}

SolStatus sol_state_open(SolState* state, const SolLoaded* loaded, const SolSink* error) {
  *state = (SolState){.loaded = loaded};
  const int64_t count = loaded->tables->state.count;
  if (count == 0) return SOL_OK;
  state->tensors = calloc(count, sizeof *state->tensors);
  if (!state->tensors) return sol_out_of_memory(error);
  SolQueue* queue = NULL;
  SOL_TRY(loaded->runtime->open(loaded->device, loaded->threads, &queue, error));
  state->queue = queue;
  for (int32_t i = 0; i < count; ++i) {
    const SolStateRow* row = row_of(state, i);
    int64_t bytes = sol_dtype_bytes((int32_t)row->dtype);
    for (int64_t axis = 0; axis < row->example.count; ++axis)
      bytes *= SOL_ITEMS(loaded->tables, int64_t, row->example)[axis];
    SOL_TRY(sol_state_reserve(state, i, bytes, error));
  }
  return SOL_OK;
}

static void release(SolState* state, SolStateTensor* tensor) {
  if (tensor->memory) state->loaded->runtime->release(state->queue, tensor->memory);
  *tensor = (SolStateTensor){0};
}

void sol_state_close(SolState* state) {
  for (int64_t i = 0; state->tensors && i < state->loaded->tables->state.count; ++i) release(state, &state->tensors[i]);
  if (state->queue) state->loaded->runtime->close(state->queue);
  free(state->tensors);
}

void sol_state_reset(SolState* state) {
  for (int64_t i = 0; i < state->loaded->tables->state.count; ++i) state->tensors[i].filled = 0;
  state->batch = 0;
}

SolStatus sol_state_reserve(SolState* state, int32_t number, int64_t bytes, const SolSink* error) {
  SolStateTensor* tensor = &state->tensors[number];
  const int64_t room = sol_room_for(bytes);
  if (room <= tensor->room) return SOL_OK;
  release(state, tensor);
  void* memory = NULL;
  SOL_TRY(state->loaded->runtime->allocate(state->queue, 2 * room, &memory, error));
  *tensor = (SolStateTensor){.memory = memory, .room = room, .current = memory, .spare = (char*)memory + room};
  return SOL_OK;
}

static SolStatus initialize(const SolState* state, int32_t number, int64_t bytes, SolQueue* queue,
                            const SolSink* error) {
  const SolLoaded* loaded = state->loaded;
  void* memory = state->tensors[number].current;
  const void* value = loaded->initial_values[number];
  if (value) return loaded->runtime->upload(queue, memory, value, bytes, error);
  if (!loaded->own_memory) {
    memset(memory, 0, bytes);
    return SOL_OK;
  }
  void* zeros = calloc(bytes, 1);
  const SolStatus status =
      zeros ? loaded->runtime->upload(queue, memory, zeros, bytes, error) : sol_out_of_memory(error);
  free(zeros);
  return status;
}

SolStatus sol_state_read(SolState* state, int32_t number, int64_t bytes, SolQueue* queue, void** address,
                         const SolSink* error) {
  SolStateTensor* tensor = &state->tensors[number];
  SOL_TRY(sol_state_reserve(state, number, bytes, error));
  if (tensor->filled < bytes) {
    SOL_TRY(initialize(state, number, bytes, queue, error));
    tensor->filled = bytes;
  }
  *address = tensor->current;
  return SOL_OK;
}

void sol_state_commit(SolState* state, int32_t number, void* written, int64_t bytes, int64_t batch) {
  SolStateTensor* tensor = &state->tensors[number];
  if (written == tensor->spare) tensor->spare = tensor->current;
  tensor->current = written;
  tensor->filled = bytes;
  if (row_of(state, number)->batch_axis >= 0) state->batch = batch;
}
