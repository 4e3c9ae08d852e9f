#include "kit/loading.h"

#include <stdlib.h>

#include "kit/failure.h"
#include "kit/runtimes.h"
#include "kit/weights.h"

enum { BLOCK_BYTES = 64 << 20 };

struct SolBlock {
  SolBlock* next;
  void* memory;
  int64_t bytes;
  int64_t used;
};

static SolStatus load_module(SolLoaded* loaded, const char* images, const SolOpenOptions* options,
                             const SolSink* error) {
  const SolProgramPlan* plan = loaded->plan;
  const SolBytes image = {images + plan->image.offset, plan->image.count};
  if (plan->runtime.count == 0) {
    loaded->runtime = sol_host_runtime();
    return sol_host_adopt(image, &loaded->module, error);
  }
  const char* file = options->runtime ? options->runtime : SOL_ITEMS(loaded->program, char, plan->runtime);
  SOL_TRY(sol_runtime_open(file, &loaded->runtime, error));
  return loaded->runtime->load(options->device, image, &loaded->module, error);
}

static SolStatus choose(SolLoaded* loaded, const char* images, const SolOpenOptions* options, const SolSink* error) {
  const SolProgram* program = loaded->program;
  const SolProgramPlan* plans = SOL_ITEMS(program, SolProgramPlan, program->plans);
  SolStatus status = SOL_INVALID;
  for (loaded->plan = plans; loaded->plan < plans + program->plans.count; ++loaded->plan) {
    const char* target = SOL_ITEMS(program, char, loaded->plan->target);
    if (options->target && strcmp(options->target, target) != 0) continue;
    sol_fail(error, status, "%s%s: ", status == SOL_INVALID ? "" : "; ", target);
    status = load_module(loaded, images, options, error);
    if (status == SOL_OK) return SOL_OK;
    loaded->module = NULL;
    if (options->target) return status;
  }
  if (!options->target) return status;
  sol_fail(error, status, "the library has no target \"%.64s\"; it has", options->target);
  for (int64_t i = 0; i < program->plans.count; ++i)
    sol_fail(error, status, " %s", SOL_ITEMS(program, char, plans[i].target));
  return status;
}

SolStatus sol_load(SolLoaded* loaded, const SolProgram* program, const char* images, const SolOpenOptions* options,
                   const SolSink* error) {
  *loaded = (SolLoaded){.program = program, .device = options->device};
  if (program->format != SOL_DEPLOYED_FORMAT)
    return sol_fail(error, SOL_UNSUPPORTED, "the model has format %d, and was linked with a kit for %d",
                    (int)program->format, SOL_DEPLOYED_FORMAT);
  SOL_TRY(choose(loaded, images, options, error));
  const SolProgramPlan* plan = loaded->plan;
  loaded->buffers = SOL_ITEMS(program, SolProgramBuffer, plan->buffers);
  loaded->own_memory = SOL_HAS_ENTRY(loaded->runtime, devices);
  loaded->threads =
      options->threads > 0 && options->threads < plan->threads ? options->threads : (uint32_t)plan->threads;
  loaded->kernels = (const SolKernel**)calloc(plan->symbols.count + 1, sizeof(void*));
  loaded->constants = (char**)calloc(plan->buffers.count + 1, sizeof *loaded->constants);
  if (!loaded->kernels || !loaded->constants) return sol_out_of_memory(error);
  for (int64_t i = 0; i < plan->symbols.count; ++i) {
    const char* symbol = SOL_ITEMS(program, char, SOL_ITEMS(program, SolSpan, plan->symbols)[i]);
    SOL_TRY(loaded->runtime->find(loaded->module, symbol, &loaded->kernels[i], error));
  }
  return SOL_OK;
}

void sol_unload(SolLoaded* loaded) {
  if (loaded->module) loaded->runtime->unload(loaded->module);
  free((void*)loaded->kernels);
  free((void*)loaded->constants);
}

void sol_release_blocks(SolWorkspace* workspace, SolBlock* blocks) {
  while (blocks) {
    SolBlock* first = blocks;
    blocks = first->next;
    if (first->memory) workspace->loaded->runtime->release(workspace->queue, first->memory);
    free(first);
  }
}

static int64_t room_for_constant(const SolWorkspace* w, const SolProgramBuffer* buffer, bool lasting) {
  const bool constant = buffer->role == SOL_BUFFER_WEIGHT || buffer->role == SOL_BUFFER_PREPARED;
  return constant && (buffer->lasting != 0) == lasting
             ? sol_room_for(sol_sizes_bytes(w->loaded->program, buffer, w->sizes))
             : 0;
}

static SolStatus place_constants(SolWorkspace* w, bool lasting, SolBlock** blocks, const SolSink* error) {
  const SolLoaded* loaded = w->loaded;
  const int64_t count = loaded->plan->buffers.count;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t room = room_for_constant(w, &loaded->buffers[i], lasting);
    if (room == 0) continue;
    if (!*blocks || (*blocks)->used == (*blocks)->bytes) {
      SolBlock* block = calloc(1, sizeof *block);
      if (!block) return sol_out_of_memory(error);
      *block = (SolBlock){.next = *blocks, .bytes = room};
      *blocks = block;
      for (int64_t k = i + 1; k < count; ++k) {
        const int64_t more = room_for_constant(w, &loaded->buffers[k], lasting);
        if (block->bytes + more > BLOCK_BYTES) break;
        block->bytes += more;
      }
      SOL_TRY(loaded->runtime->allocate(w->queue, block->bytes, &block->memory, error));
    }
    loaded->constants[i] = (char*)(*blocks)->memory + (*blocks)->used;
    (*blocks)->used += room;
  }
  return SOL_OK;
}

static SolStatus read_weight(SolWorkspace* w, const SolWeights* weights, int64_t buffer, const SolSink* error) {
  const SolLoaded* loaded = w->loaded;
  const int64_t number = loaded->buffers[buffer].source;
  if (!loaded->own_memory) return sol_weights_read(weights, number, loaded->constants[buffer], error);
  const int64_t bytes = sol_sizes_bytes(loaded->program, &loaded->buffers[buffer], w->sizes);
  void* copy = malloc(bytes + 1);
  SolStatus status = copy ? sol_weights_read(weights, number, copy, error) : sol_out_of_memory(error);
  if (status == SOL_OK) status = loaded->runtime->upload(w->queue, loaded->constants[buffer], copy, bytes, error);
  free(copy);
  return status;
}

static SolStatus prepare(SolWorkspace* w, const SolWeights* weights, SolBlock** lasting, SolBlock** passing,
                         const SolSink* error) {
  SOL_TRY(place_constants(w, true, lasting, error));
  SOL_TRY(place_constants(w, false, passing, error));
  for (int64_t i = 0; i < w->loaded->plan->buffers.count; ++i) {
    if (w->loaded->buffers[i].role == SOL_BUFFER_WEIGHT) SOL_TRY(read_weight(w, weights, i, error));
  }
  return sol_workspace_prepare(w, error);
}

SolStatus sol_load_weights(SolWorkspace* workspace, const char* path, SolBlock** blocks, const SolSink* error) {
  SolWeights weights;
  SOL_TRY(sol_weights_open(&weights, workspace->loaded->program, path, error));
  SolBlock* passing = NULL;
  const SolStatus status = prepare(workspace, &weights, blocks, &passing, error);
  sol_release_blocks(workspace, passing);
  sol_weights_close(&weights);
  return status;
}
