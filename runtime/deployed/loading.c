#include "runtime/deployed/loading.h"

#include <stdlib.h>

#include "runtime/deployed/types.h"
#include "runtime/deployed/weights.h"
#include "runtime/executor/failure.h"
#include "runtime/host/runtimes.h"

enum { BLOCK_BYTES = 64 << 20 };

struct SolBlock {
  SolBlock* next;
  void* memory;
  int64_t bytes;
  int64_t used;
};

static SolStatus load_module(SolLoaded* loaded, const char* code, const SolOpenOptions* options, const SolSink* error) {
  const SolTargetRow* row = loaded->target;
  const SolBytes object = {code + row->code.offset, row->code.count};
  if (row->runtime.count == 0) {
    loaded->runtime = sol_host_runtime();
    return sol_host_adopt(object, &loaded->module, error);
  }
  const char* file = options->runtime ? options->runtime : SOL_ITEMS(loaded->tables, char, row->runtime);
  SOL_TRY(sol_runtime_open(file, &loaded->runtime, error));
  return loaded->runtime->load(options->device, object, &loaded->module, error);
}

static SolStatus choose(SolLoaded* loaded, const char* code, const SolOpenOptions* options, const SolSink* error) {
  const SolTables* tables = loaded->tables;
  const SolTargetRow* rows = SOL_ITEMS(tables, SolTargetRow, tables->targets);
  SolStatus status = SOL_INVALID;
  for (loaded->target = rows; loaded->target < rows + tables->targets.count; ++loaded->target) {
    const char* target = SOL_ITEMS(tables, char, loaded->target->target);
    if (options->target && strcmp(options->target, target) != 0) continue;
    sol_fail(error, status, "%s%s: ", status == SOL_INVALID ? "" : "; ", target);
    status = load_module(loaded, code, options, error);
    if (status == SOL_OK) return SOL_OK;
    loaded->module = NULL;
    if (options->target) return status;
  }
  if (!options->target) return status;
  sol_fail(error, status, "the library has no target \"%.64s\"; it has", options->target);
  for (int64_t i = 0; i < tables->targets.count; ++i)
    sol_fail(error, status, " %s", SOL_ITEMS(tables, char, rows[i].target));
  return status;
}

SolStatus sol_load(SolLoaded* loaded, const SolTables* tables, const char* code, const SolOpenOptions* options,
                   const SolSink* error) {
  *loaded = (SolLoaded){.tables = tables, .device = options->device};
  if (tables->plan_format != SOL_PLAN_FORMAT)
    return sol_fail(error, SOL_UNSUPPORTED, "the model has format %d, and was linked with a runtime for %d",
                    (int)tables->plan_format, SOL_PLAN_FORMAT);
  SOL_TRY(choose(loaded, code, options, error));
  const SolTargetRow* row = loaded->target;
  loaded->plan = SOL_ITEMS(tables, SolPlan, row->plan);
  loaded->own_memory = SOL_HAS_ENTRY(loaded->runtime, devices);
  loaded->threads = options->threads > 0 && options->threads < row->threads ? options->threads : (uint32_t)row->threads;
  loaded->kernels = (const SolKernel**)calloc(row->symbols.count + 1, sizeof(void*));
  loaded->constants = (void**)calloc(loaded->plan->buffers.count + 1, sizeof *loaded->constants);
  if (!loaded->kernels || !loaded->constants) return sol_out_of_memory(error);
  for (int64_t i = 0; i < row->symbols.count; ++i) {
    const char* symbol = SOL_ITEMS(tables, char, SOL_ITEMS(tables, SolSpan, row->symbols)[i]);
    SOL_TRY(loaded->runtime->find(loaded->module, symbol, &loaded->kernels[i], error));
  }
  return SOL_OK;
}

void sol_unload(SolLoaded* loaded) {
  if (loaded->module) loaded->runtime->unload(loaded->module);
  free((void*)loaded->kernels);
  free((void*)loaded->constants);
}

static int compare_buffers(const void* a, const void* b) { return *(const int32_t*)a - *(const int32_t*)b; }

static bool touches(const SolPlan* plan, const SolStage* stage, int32_t buffer) {
  const int32_t* touched = SOL_PLAN_ITEMS(plan, int32_t, stage->touched);
  return bsearch(&buffer, touched, stage->touched.count, sizeof buffer, compare_buffers) != NULL;
}

int64_t sol_output_of(const SolLoaded* loaded, int32_t buffer) {
  for (int64_t i = 0; i < loaded->tables->results.count; ++i) {
    if (SOL_ITEMS(loaded->tables, int64_t, loaded->tables->results)[i] == buffer) return i;
  }
  return -1;
}

bool sol_calls_use(const SolLoaded* loaded, int32_t buffer) {
  return touches(loaded->plan, sol_forward(loaded->plan), buffer) || sol_output_of(loaded, buffer) >= 0;
}

SolStatus sol_finish(const SolLoaded* loaded, SolQueue* queue, SolStatus status, const SolSink* error) {
  const SolStatus finished = loaded->runtime->finish(queue, status == SOL_OK ? error : SOL_SILENCE);
  return status == SOL_OK ? finished : status;
}

// What loading the weights works with.
typedef struct Loader {
  SolLoaded* loaded;
  SolQueue* queue;
  const int64_t* sizes;
  SolWeights weights;
  SolBlock* passing;  // Memory for the constants that only prepacking reads.
} Loader;

static void release_blocks(const SolLoaded* loaded, SolQueue* queue, SolBlock* blocks) {
  while (blocks) {
    SolBlock* first = blocks;
    blocks = first->next;
    if (first->memory) loaded->runtime->release(queue, first->memory);
    free(first);
  }
}

void sol_release_weights(SolLoaded* loaded, SolQueue* queue) { release_blocks(loaded, queue, loaded->blocks); }

// The bytes to reserve for a constant, or 0 to skip the buffer. `lasting` selects the constants that calls use.
static int64_t room_for_constant(const Loader* l, int32_t buffer, bool lasting) {
  const SolPlan* plan = l->loaded->plan;
  const bool constant = sol_is_weight(l->loaded, buffer) || touches(plan, &plan->prepacking, buffer);
  if (!constant || sol_calls_use(l->loaded, buffer) != lasting) return 0;
  return sol_room_for(sol_buffer_bytes(plan, buffer, l->sizes));
}

static SolStatus place_constants(Loader* l, bool lasting, const SolSink* error) {
  SolBlock** blocks = lasting ? &l->loaded->blocks : &l->passing;
  const int32_t count = l->loaded->plan->buffers.count;
  for (int32_t i = 0; i < count; ++i) {
    const int64_t room = room_for_constant(l, i, lasting);
    if (room == 0) continue;
    if (!*blocks || (*blocks)->used == (*blocks)->bytes) {
      SolBlock* block = calloc(1, sizeof *block);
      if (!block) return sol_out_of_memory(error);
      *block = (SolBlock){.next = *blocks, .bytes = room};
      *blocks = block;
      for (int32_t k = i + 1; k < count; ++k) {
        const int64_t more = room_for_constant(l, k, lasting);
        if (block->bytes + more > BLOCK_BYTES) break;
        block->bytes += more;
      }
      SOL_TRY(l->loaded->runtime->allocate(l->queue, block->bytes, &block->memory, error));
    }
    l->loaded->constants[i] = (char*)(*blocks)->memory + (*blocks)->used;
    (*blocks)->used += room;
  }
  return SOL_OK;
}

static SolStatus read_weight(const Loader* l, int32_t buffer, const SolSink* error) {
  const SolLoaded* loaded = l->loaded;
  const int64_t number = -1 - sol_source_of(loaded, buffer);
  if (!loaded->own_memory) return sol_weights_read(&l->weights, number, loaded->constants[buffer], error);
  const int64_t bytes = sol_buffer_bytes(loaded->plan, buffer, l->sizes);
  void* copy = malloc(bytes + 1);
  SolStatus status = copy ? sol_weights_read(&l->weights, number, copy, error) : sol_out_of_memory(error);
  if (status == SOL_OK) status = loaded->runtime->upload(l->queue, loaded->constants[buffer], copy, bytes, error);
  free(copy);
  return status;
}

static SolStatus load_and_prepack(Loader* l, const SolSink* error) {
  const SolLoaded* loaded = l->loaded;
  SOL_TRY(place_constants(l, true, error));
  SOL_TRY(place_constants(l, false, error));
  for (int32_t i = 0; i < loaded->plan->buffers.count; ++i) {
    if (sol_is_weight(loaded, i)) SOL_TRY(read_weight(l, i, error));
  }
  SolContext* context = sol_context_open(loaded->plan, loaded->runtime, loaded->kernels, l->queue);
  if (!context) return sol_out_of_memory(error);
  const SolRun run = {.stage = &loaded->plan->prepacking, .sizes = l->sizes, .placed = loaded->constants};
  bool complete = false;
  const SolStatus status = sol_finish(loaded, l->queue, sol_execute(context, &run, &complete, error), error);
  sol_context_close(context);
  return status;
}

SolStatus sol_load_weights(SolLoaded* loaded, const char* path, SolQueue* queue, const int64_t* sizes,
                           const SolSink* error) {
  Loader loader = {.loaded = loaded, .queue = queue, .sizes = sizes};
  SOL_TRY(sol_weights_open(&loader.weights, loaded->tables, path, error));
  const SolStatus status = load_and_prepack(&loader, error);
  release_blocks(loaded, queue, loader.passing);
  sol_weights_close(&loader.weights);
  return status;
}
