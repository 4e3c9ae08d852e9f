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

static SolStatus load_modules(SolLoaded* loaded, const char* code, const SolOpenOptions* options,
                              const SolSink* error) {
  const SolTargetRow* target = loaded->target;
  const bool on_host = target->runtime.count == 0;
  loaded->runtime = sol_host_runtime();
  const char* file = options->runtime ? options->runtime : SOL_ITEMS(loaded->tables, char, target->runtime);
  if (!on_host) SOL_TRY(sol_runtime_open(file, &loaded->runtime, error));
  for (int64_t i = 0; i < loaded->plan_count; ++i) {
    const SolPlanRow* row = SOL_ITEMS(loaded->tables, SolPlanRow, target->plans) + i;
    const SolBytes object = {code + row->code.offset, row->code.count};
    SolModule* module = NULL;
    SOL_TRY(on_host ? sol_host_adopt(object, &module, error)
                    : loaded->runtime->load(options->device, object, &module, error));
    loaded->plans[i] = (SolLoadedPlan){.row = row, .module = module};
  }
  return SOL_OK;
}

static void unload_modules(SolLoaded* loaded) {
  for (SolLoadedPlan* plan = loaded->plans; plan && plan < loaded->plans + loaded->plan_count; ++plan) {
    if (plan->module) loaded->runtime->unload(plan->module);
    free((void*)plan->kernels);
    free((void*)plan->constants);
    *plan = (SolLoadedPlan){0};
  }
}

static SolStatus choose(SolLoaded* loaded, const char* code, const SolOpenOptions* options, const SolSink* error) {
  const SolTables* tables = loaded->tables;
  const SolTargetRow* rows = SOL_ITEMS(tables, SolTargetRow, tables->targets);
  SolStatus status = SOL_INVALID;
  for (loaded->target = rows; loaded->target < rows + tables->targets.count; ++loaded->target) {
    const char* target = SOL_ITEMS(tables, char, loaded->target->target);
    if (options->target && strcmp(options->target, target) != 0) continue;
    sol_fail(error, status, "%s%s: ", status == SOL_INVALID ? "" : "; ", target);
    status = load_modules(loaded, code, options, error);
    if (status == SOL_OK) return SOL_OK;
    unload_modules(loaded);
    if (options->target) return status;
  }
  if (!options->target) return status;
  sol_fail(error, status, "the library has no target \"%.64s\"; it has", options->target);
  for (int64_t i = 0; i < tables->targets.count; ++i)
    sol_fail(error, status, " %s", SOL_ITEMS(tables, char, rows[i].target));
  return status;
}

static SolStatus find_kernels(const SolLoaded* loaded, SolLoadedPlan* plan, const SolSink* error) {
  const SolTables* tables = loaded->tables;
  const SolPlanRow* row = plan->row;
  plan->plan = SOL_ITEMS(tables, SolPlan, row->plan);
  plan->roles = SOL_ITEMS(tables, SolRole, row->roles);
  plan->kernels = (const SolKernel**)calloc(row->symbols.count + 1, sizeof(void*));
  plan->constants = (void**)calloc(row->roles.count + 1, sizeof *plan->constants);
  if (!plan->kernels || !plan->constants) return sol_out_of_memory(error);
  for (int64_t i = 0; i < row->symbols.count; ++i) {
    const char* symbol = SOL_ITEMS(tables, char, SOL_ITEMS(tables, SolSpan, row->symbols)[i]);
    SOL_TRY(loaded->runtime->find(plan->module, symbol, &plan->kernels[i], error));
  }
  return SOL_OK;
}

SolStatus sol_load(SolLoaded* loaded, const SolTables* tables, const char* code, const SolOpenOptions* options,
                   const SolSink* error) {
  *loaded = (SolLoaded){.tables = tables, .device = options->device};
  if (tables->plan_format != SOL_PLAN_FORMAT)
    return sol_fail(error, SOL_UNSUPPORTED, "the model has format %d, and was linked with a runtime for %d",
                    (int)tables->plan_format, SOL_PLAN_FORMAT);
  loaded->plan_count = SOL_ITEMS(tables, SolTargetRow, tables->targets)->plans.count;
  loaded->plans = calloc(loaded->plan_count, sizeof *loaded->plans);
  loaded->initial_values = (void**)calloc(tables->state.count + 1, sizeof *loaded->initial_values);
  if (!loaded->plans || !loaded->initial_values) return sol_out_of_memory(error);
  SOL_TRY(choose(loaded, code, options, error));
  const SolTargetRow* row = loaded->target;
  loaded->own_memory = SOL_HAS_ENTRY(loaded->runtime, devices);
  loaded->threads = options->threads > 0 && options->threads < row->threads ? options->threads : (uint32_t)row->threads;
  for (int64_t i = 0; i < loaded->plan_count; ++i) SOL_TRY(find_kernels(loaded, &loaded->plans[i], error));
  return SOL_OK;
}

void sol_unload(SolLoaded* loaded) {
  unload_modules(loaded);
  for (int64_t i = 0; loaded->initial_values && i < loaded->tables->state.count; ++i) free(loaded->initial_values[i]);
  free((void*)loaded->initial_values);
  free(loaded->plans);
}

SolStatus sol_finish(const SolLoaded* loaded, SolQueue* queue, SolStatus status, const SolSink* error) {
  const SolStatus finished = loaded->runtime->finish(queue, status == SOL_OK ? error : SOL_SILENCE);
  return status == SOL_OK ? finished : status;
}

// What loading the weights works with.
typedef struct Loader {
  SolLoaded* loaded;
  SolQueue* queue;
  SolWeights weights;
  const SolConstantRow* constants;
  void** addresses;   // Of each constant.
  SolBlock* passing;  // Memory for the constants that only prepacking reads.
  int64_t plan;       // The one that is prepacking.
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

// The bytes to reserve for a constant, or 0 to skip it. `lasting` selects the constants that calls use.
static int64_t room_for_constant(const Loader* l, int64_t number, bool lasting) {
  return (l->constants[number].lasting != 0) == lasting ? sol_room_for(l->constants[number].bytes) : 0;
}

static SolStatus place_constants(Loader* l, bool lasting, const SolSink* error) {
  SolBlock** blocks = lasting ? &l->loaded->blocks : &l->passing;
  const int64_t count = l->loaded->target->constants.count;
  for (int64_t i = 0; i < count; ++i) {
    const int64_t room = room_for_constant(l, i, lasting);
    if (room == 0) continue;
    if (!*blocks || (*blocks)->used == (*blocks)->bytes) {
      SolBlock* block = calloc(1, sizeof *block);
      if (!block) return sol_out_of_memory(error);
      *block = (SolBlock){.next = *blocks, .bytes = room};
      *blocks = block;
      for (int64_t k = i + 1; k < count; ++k) {
        const int64_t more = room_for_constant(l, k, lasting);
        if (block->bytes + more > BLOCK_BYTES) break;
        block->bytes += more;
      }
      SOL_TRY(l->loaded->runtime->allocate(l->queue, block->bytes, &block->memory, error));
    }
    l->addresses[i] = (char*)(*blocks)->memory + (*blocks)->used;
    (*blocks)->used += room;
  }
  return SOL_OK;
}

static SolStatus read_weight(const Loader* l, int64_t constant, const SolSink* error) {
  const SolConstantRow* row = &l->constants[constant];
  if (!l->loaded->own_memory) return sol_weights_read(&l->weights, row->weight, l->addresses[constant], error);
  void* copy = malloc(row->bytes + 1);
  SolStatus status = copy ? sol_weights_read(&l->weights, row->weight, copy, error) : sol_out_of_memory(error);
  if (status == SOL_OK) status = l->loaded->runtime->upload(l->queue, l->addresses[constant], copy, row->bytes, error);
  free(copy);
  return status;
}

static SolStatus read_initial_values(const Loader* l, const SolSink* error) {
  const SolTables* tables = l->loaded->tables;
  void** values = l->loaded->initial_values;
  for (int64_t i = 0; i < tables->state.count; ++i) {
    const int64_t weight = SOL_ITEMS(tables, SolStateRow, tables->state)[i].weight;
    if (weight < 0) continue;
    values[i] = malloc(SOL_ITEMS(tables, SolWeightRow, tables->weights)[weight].bytes + 1);
    SOL_TRY(values[i] ? sol_weights_read(&l->weights, weight, values[i], error) : sol_out_of_memory(error));
  }
  return SOL_OK;
}

// Skips a prepacking step whose results an earlier plan has made.
static SolStatus launch_if_new(void* loader, const SolStep* step, const SolLaunch* launch, const SolSink* error) {
  const Loader* l = loader;
  const SolLoadedPlan* plan = &l->loaded->plans[l->plan];
  const int32_t result = SOL_PLAN_ITEMS(plan->plan, int32_t, step->buffers)[step->buffers.count - 1];
  if (l->constants[plan->roles[result].number].maker != l->plan) return SOL_OK;
  return l->loaded->runtime->launch(l->queue, launch, error);
}

static SolStatus prepack(Loader* l, const SolSink* error) {
  const SolLoaded* loaded = l->loaded;
  const SolLoadedPlan* plan = &loaded->plans[l->plan];
  for (int64_t i = 0; i < plan->row->roles.count; ++i) {
    if (plan->roles[i].kind == SOL_ROLE_CONSTANT) plan->constants[i] = l->addresses[plan->roles[i].number];
  }
  SolContext* context = sol_context_open(plan->plan, loaded->runtime, plan->kernels, l->queue);
  if (!context) return sol_out_of_memory(error);
  const SolRun run = {.stage = &plan->plan->prepacking,
                      .sizes = SOL_ITEMS(loaded->tables, int64_t, plan->row->example),
                      .placed = plan->constants,
                      .launch = launch_if_new,
                      .launch_data = l};
  bool complete = false;
  const SolStatus status = sol_finish(loaded, l->queue, sol_execute(context, &run, &complete, error), error);
  sol_context_close(context);
  return status;
}

static SolStatus load_and_prepack(Loader* l, const SolSink* error) {
  SOL_TRY(place_constants(l, true, error));
  SOL_TRY(place_constants(l, false, error));
  for (int64_t i = 0; i < l->loaded->target->constants.count; ++i) {
    if (l->constants[i].weight >= 0) SOL_TRY(read_weight(l, i, error));
  }
  SOL_TRY(read_initial_values(l, error));
  for (l->plan = 0; l->plan < l->loaded->plan_count; ++l->plan) SOL_TRY(prepack(l, error));
  return SOL_OK;
}

SolStatus sol_load_weights(SolLoaded* loaded, const char* path, SolQueue* queue, const SolSink* error) {
  const SolSpan constants = loaded->target->constants;
  Loader loader = {.loaded = loaded, .queue = queue, .constants = SOL_ITEMS(loaded->tables, SolConstantRow, constants)};
  SOL_TRY(sol_weights_open(&loader.weights, loaded->tables, path, error));
  loader.addresses = (void**)calloc(constants.count + 1, sizeof *loader.addresses);
  const SolStatus status = loader.addresses ? load_and_prepack(&loader, error) : sol_out_of_memory(error);
  release_blocks(loaded, queue, loader.passing);
  free((void*)loader.addresses);
  sol_weights_close(&loader.weights);
  return status;
}
