// A deployed library's functions, each of which it exports under the model's name: see templates/model.h.in.
// The exported wrappers supply the `tables`, `code` and `method` arguments.
#include <pthread.h>
#include <stdlib.h>

#include "runtime/deployed/call.h"
#include "runtime/executor/failure.h"
#include "runtime/host/processor.h"
#include "runtime/host/runtimes.h"
#include "runtime/host/thread_pool.h"

enum { MOST_CALLS = 4096 };

// What all instances of an opened model have in common.
typedef struct Shared {
  SolLoaded loaded;
  // Serializes GPU calls. Some drivers, such as PoCL 3.1, abort if two queues run one kernel at once.
  pthread_mutex_t turn;
  pthread_mutex_t mutex;  // Guards the rest.
  SolWorkspace* spare;    // Idle workspaces. There are as many as calls have ever run at once.
  int64_t instances;
} Shared;

// An instance.
typedef struct SolModel {
  Shared* shared;
  pthread_mutex_t mutex;  // Guards the state.
  SolState state;
} SolModel;

static void append(void* context, SolBytes bytes) {
  SolMessage* message = context;
  if (!message) return;
  const size_t used = strlen(message->text);
  snprintf(message->text + used, sizeof message->text - used, "%.*s", (int)bytes.size, bytes.data);
}

static SolSink sink_for(SolMessage* message) {
  if (message) message->text[0] = '\0';
  return (SolSink){sizeof(SolSink), message, append};
}

static const SolMethodRow* method_of(const SolTables* tables, int32_t method) {
  return SOL_ITEMS(tables, SolMethodRow, tables->methods) + method;
}

static void give_back(Shared* shared, SolWorkspace* workspace) {
  if (!workspace) return;
  pthread_mutex_lock(&shared->mutex);
  workspace->next = shared->spare;
  shared->spare = workspace;
  pthread_mutex_unlock(&shared->mutex);
}

// Takes a workspace and binds its sizes. Give it back after a failure too.
static SolStatus borrow(SolModel* model, const SolMethodRow* method, const SolTensor* inputs, SolWorkspace** workspace,
                        const SolSink* error) {
  Shared* shared = model->shared;
  pthread_mutex_lock(&shared->mutex);
  *workspace = shared->spare;
  if (*workspace) shared->spare = (*workspace)->next;
  pthread_mutex_unlock(&shared->mutex);
  if (!*workspace) SOL_TRY(sol_workspace_open(&shared->loaded, workspace, error));
  return sol_workspace_bind(*workspace, method, &model->state, inputs, error);
}

// Starts a call of a method, which has the state to itself until `leave`. Null if the arguments are at fault.
static const SolMethodRow* enter(SolModel* model, int32_t number, const SolTensor* inputs, const SolSink* error) {
  const SolMethodRow* method = model ? method_of(model->shared->loaded.tables, number) : NULL;
  if (!method || (!inputs && method->inputs.count > 0)) {
    sol_fail(error, SOL_INVALID, "%s", method ? "the inputs are null" : "the model is not open");
    return NULL;
  }
  if (method->uses_state) pthread_mutex_lock(&model->mutex);
  return method;
}

static SolResult leave(SolModel* model, const SolMethodRow* method, SolStatus status) {
  if (method->uses_state) pthread_mutex_unlock(&model->mutex);
  return (SolResult)status;
}

void sol_model_example(const SolTables* tables, int32_t method, SolTensor* inputs) {
  const SolSpan ports = method_of(tables, method)->inputs;
  const SolPortRow* port = SOL_ITEMS(tables, SolPortRow, ports);
  for (int64_t i = 0; i < ports.count; ++i, ++port) {
    inputs[i] = (SolTensor){.bytes = sol_dtype_bytes((int32_t)port->dtype),
                            .dtype = (int32_t)port->dtype,
                            .rank = (int32_t)port->example.count};
    for (int axis = 0; axis < inputs[i].rank; ++axis) {
      inputs[i].shape[axis] = SOL_ITEMS(tables, int64_t, port->example)[axis];
      inputs[i].bytes *= inputs[i].shape[axis];
    }
  }
}

static void stand_by(void* context, int thread) { (void)context, (void)thread; }

static SolStatus start(Shared* shared, const char* weights, const SolSink* error) {
  SolLoaded* loaded = &shared->loaded;
  SOL_TRY(sol_workspace_open(loaded, &shared->spare, error));
  SOL_TRY(sol_load_weights(loaded, weights, shared->spare->queue, error));
  SOL_TRY(sol_workspace_reserve_examples(shared->spare, error));
  const int cores = sol_processor_cores();
  // The threads start now, and not in the first call.
  if (loaded->runtime == sol_host_runtime())
    sol_pool_run((int)loaded->threads < cores ? (int)loaded->threads : cores, stand_by, NULL);
  return SOL_OK;
}

static void retain(Shared* shared) {
  pthread_mutex_lock(&shared->mutex);
  ++shared->instances;
  pthread_mutex_unlock(&shared->mutex);
}

static void release(Shared* shared) {
  pthread_mutex_lock(&shared->mutex);
  const bool last = --shared->instances == 0;
  pthread_mutex_unlock(&shared->mutex);
  if (!last) return;
  if (shared->spare) sol_release_weights(&shared->loaded, shared->spare->queue);
  while (shared->spare) {
    SolWorkspace* first = shared->spare;
    shared->spare = first->next;
    sol_workspace_close(first);
  }
  sol_unload(&shared->loaded);
  pthread_mutex_destroy(&shared->mutex);
  pthread_mutex_destroy(&shared->turn);
  free(shared);
}

void sol_model_close(SolModel* model) {
  if (!model) return;
  sol_state_close(&model->state);
  release(model->shared);
  pthread_mutex_destroy(&model->mutex);
  free(model);
}

static SolStatus add_instance(Shared* shared, SolModel** model, const SolSink* error) {
  SolModel* made = calloc(1, sizeof *made);
  if (!made) return sol_out_of_memory(error);
  made->shared = shared;
  retain(shared);
  pthread_mutex_init(&made->mutex, NULL);
  const SolStatus status = sol_state_open(&made->state, &shared->loaded, error);
  if (status == SOL_OK) *model = made;
  if (status != SOL_OK) sol_model_close(made);
  return status;
}

SolResult sol_model_open(const SolTables* tables, const char* code, const char* weights, const SolOpenOptions* options,
                         SolModel** model, SolMessage* message) {
  const SolSink error = sink_for(message);
  if (model) *model = NULL;
  if (!model || !weights)
    return (SolResult)sol_fail(&error, SOL_INVALID, "%s is null",
                               model ? "the weights' path" : "the place for the model");
  if (options && options->struct_size < sizeof *options)
    return (SolResult)sol_fail(&error, SOL_INVALID, "the options' struct_size is not sizeof(SolOpenOptions)");
  Shared* shared = calloc(1, sizeof *shared);
  if (!shared) return (SolResult)sol_out_of_memory(&error);
  pthread_mutex_init(&shared->mutex, NULL);
  pthread_mutex_init(&shared->turn, NULL);
  retain(shared);
  SolStatus status = sol_load(&shared->loaded, tables, code, options ? options : &(SolOpenOptions){0}, &error);
  if (status == SOL_OK) sink_for(message);  // Clears the reasons why targets were skipped.
  if (status == SOL_OK) status = start(shared, weights, &error);
  if (status == SOL_OK) status = add_instance(shared, model, &error);
  release(shared);
  return (SolResult)status;
}

SolResult sol_model_share(SolModel* model, SolModel** another, SolMessage* message) {
  const SolSink error = sink_for(message);
  if (!another) return (SolResult)sol_fail(&error, SOL_INVALID, "the place for the model is null");
  *another = NULL;
  if (!model) return (SolResult)sol_fail(&error, SOL_INVALID, "the model is not open");
  return (SolResult)add_instance(model->shared, another, &error);
}

void sol_model_reset(SolModel* model) {
  if (!model) return;
  pthread_mutex_lock(&model->mutex);
  sol_state_reset(&model->state);
  pthread_mutex_unlock(&model->mutex);
}

const char* sol_model_target(const SolModel* model) {
  return model ? SOL_ITEMS(model->shared->loaded.tables, char, model->shared->loaded.target->target) : "";
}

SolResult sol_model_shapes(SolModel* model, int32_t number, const SolTensor* inputs, SolTensor* outputs,
                           SolMessage* message) {
  const SolSink error = sink_for(message);
  const SolMethodRow* method = enter(model, number, inputs, &error);
  if (!method) return SOL_RESULT_INVALID;
  if (!outputs && method->outputs.count > 0)
    return leave(model, method, sol_fail(&error, SOL_INVALID, "the outputs are null"));
  SolWorkspace* workspace = NULL;
  const SolStatus status = borrow(model, method, inputs, &workspace, &error);
  for (int64_t i = 0; status == SOL_OK && i < method->outputs.count; ++i)
    outputs[i].bytes = sol_workspace_describe(workspace, i, &outputs[i]);
  give_back(model->shared, workspace);
  return leave(model, method, status);
}

// Each level of the recursion holds its workspace, so that the next level gets a different one.
static SolStatus reserve(SolModel* model, const SolMethodRow* method, const SolTensor* inputs, size_t calls,
                         const SolSink* error) {
  SolWorkspace* workspace = NULL;
  SolStatus status = borrow(model, method, inputs, &workspace, error);
  if (status == SOL_OK) status = sol_workspace_reserve(workspace, error);
  if (status == SOL_OK && calls > 1) status = reserve(model, method, inputs, calls - 1, error);
  give_back(model->shared, workspace);
  return status;
}

SolResult sol_model_reserve(SolModel* model, int32_t number, const SolTensor* inputs, size_t calls,
                            SolMessage* message) {
  const SolSink error = sink_for(message);
  if (calls > MOST_CALLS)
    return (SolResult)sol_fail(&error, SOL_INVALID, "%zu calls are past the limit of %d", calls, MOST_CALLS);
  const SolMethodRow* method = enter(model, number, inputs, &error);
  if (!method) return SOL_RESULT_INVALID;
  return leave(model, method, reserve(model, method, inputs, model->shared->loaded.own_memory ? 1 : calls, &error));
}

SolResult sol_model_run(SolModel* model, int32_t number, const SolTensor* inputs, SolTensor* outputs,
                        SolMessage* message) {
  const SolSink error = sink_for(message);
  const SolMethodRow* method = enter(model, number, inputs, &error);
  if (!method) return SOL_RESULT_INVALID;
  Shared* shared = model->shared;
  if (shared->loaded.own_memory) pthread_mutex_lock(&shared->turn);
  SolWorkspace* workspace = NULL;
  SolStatus status = borrow(model, method, inputs, &workspace, &error);
  if (status == SOL_OK) status = sol_workspace_run(workspace, inputs, outputs, &error);
  give_back(shared, workspace);
  if (shared->loaded.own_memory) pthread_mutex_unlock(&shared->turn);
  return leave(model, method, status);
}
