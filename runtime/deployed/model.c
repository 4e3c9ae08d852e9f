// A deployed library's functions, each of which it exports under the model's name: see templates/model.h.in.
// The exported wrappers supply the `tables` and `code` arguments.
#include <pthread.h>
#include <stdlib.h>

#include "runtime/deployed/call.h"
#include "runtime/deployed/types.h"
#include "runtime/executor/failure.h"
#include "runtime/host/processor.h"
#include "runtime/host/runtimes.h"
#include "runtime/host/thread_pool.h"

enum { MOST_CALLS = 4096 };

typedef struct SolModel {
  SolLoaded loaded;
  pthread_mutex_t mutex;
  // Serializes GPU calls. Some drivers, such as PoCL 3.1, abort if two queues run one kernel at once.
  pthread_mutex_t turn;
  SolWorkspace* spare;  // Idle workspaces. There are as many as calls have ever run at once.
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

static void give_back(SolModel* model, SolWorkspace* workspace) {
  if (!workspace) return;
  pthread_mutex_lock(&model->mutex);
  workspace->next = model->spare;
  model->spare = workspace;
  pthread_mutex_unlock(&model->mutex);
}

// Takes a workspace and binds its sizes. Give it back after a failure too.
static SolStatus borrow(SolModel* model, const SolTensor* inputs, SolWorkspace** workspace, const SolSink* error) {
  *workspace = NULL;
  if (!model) return sol_fail(error, SOL_INVALID, "the model is not open");
  if (!inputs && model->loaded.tables->inputs.count > 0) return sol_fail(error, SOL_INVALID, "the inputs are null");
  pthread_mutex_lock(&model->mutex);
  *workspace = model->spare;
  if (*workspace) model->spare = (*workspace)->next;
  pthread_mutex_unlock(&model->mutex);
  if (!*workspace) SOL_TRY(sol_workspace_open(&model->loaded, workspace, error));
  return sol_workspace_bind(*workspace, inputs, error);
}

void sol_model_example(const SolTables* tables, SolTensor* inputs) {
  const SolPortRow* port = SOL_ITEMS(tables, SolPortRow, tables->inputs);
  for (int64_t i = 0; i < tables->inputs.count; ++i, ++port) {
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

static SolStatus start(SolModel* model, const char* weights, const SolSink* error) {
  SolTensor* inputs = calloc(model->loaded.tables->inputs.count + 1, sizeof *inputs);
  if (!inputs) return sol_out_of_memory(error);
  sol_model_example(model->loaded.tables, inputs);
  SolWorkspace* workspace = NULL;
  SolStatus status = borrow(model, inputs, &workspace, error);
  free(inputs);
  if (status == SOL_OK) status = sol_load_weights(&model->loaded, weights, workspace->queue, workspace->sizes, error);
  if (status == SOL_OK) status = sol_workspace_reserve(workspace, error);
  give_back(model, workspace);
  const int cores = sol_processor_cores();
  // The threads start now, and not in the first call.
  if (status == SOL_OK && model->loaded.runtime == sol_host_runtime())
    sol_pool_run((int)model->loaded.threads < cores ? (int)model->loaded.threads : cores, stand_by, NULL);
  return status;
}

void sol_model_close(SolModel* model) {
  if (!model) return;
  if (model->spare) sol_release_weights(&model->loaded, model->spare->queue);
  while (model->spare) {
    SolWorkspace* first = model->spare;
    model->spare = first->next;
    sol_workspace_close(first);
  }
  sol_unload(&model->loaded);
  pthread_mutex_destroy(&model->mutex);
  pthread_mutex_destroy(&model->turn);
  free(model);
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
  SolModel* opened = calloc(1, sizeof *opened);
  if (!opened) return (SolResult)sol_out_of_memory(&error);
  pthread_mutex_init(&opened->mutex, NULL);
  pthread_mutex_init(&opened->turn, NULL);
  SolStatus status = sol_load(&opened->loaded, tables, code, options ? options : &(SolOpenOptions){0}, &error);
  if (status == SOL_OK) sink_for(message);  // Clears the reasons why targets were skipped.
  if (status == SOL_OK) status = start(opened, weights, &error);
  if (status == SOL_OK) *model = opened;
  if (status != SOL_OK) sol_model_close(opened);
  return (SolResult)status;
}

const char* sol_model_target(const SolModel* model) {
  return model ? SOL_ITEMS(model->loaded.tables, char, model->loaded.target->target) : "";
}

SolResult sol_model_shapes(SolModel* model, const SolTensor* inputs, SolTensor* outputs, SolMessage* message) {
  const SolSink error = sink_for(message);
  if (!outputs) return (SolResult)sol_fail(&error, SOL_INVALID, "the outputs are null");
  SolWorkspace* workspace = NULL;
  const SolStatus status = borrow(model, inputs, &workspace, &error);
  for (int64_t i = 0; status == SOL_OK && i < model->loaded.tables->outputs.count; ++i)
    outputs[i].bytes = sol_workspace_describe(workspace, i, &outputs[i]);
  give_back(model, workspace);
  return (SolResult)status;
}

// Each level of the recursion holds its workspace, so that the next level gets a different one.
static SolStatus reserve(SolModel* model, const SolTensor* inputs, size_t calls, const SolSink* error) {
  SolWorkspace* workspace = NULL;
  SolStatus status = borrow(model, inputs, &workspace, error);
  if (status == SOL_OK) status = sol_workspace_reserve(workspace, error);
  if (status == SOL_OK && calls > 1) status = reserve(model, inputs, calls - 1, error);
  give_back(model, workspace);
  return status;
}

SolResult sol_model_reserve(SolModel* model, const SolTensor* inputs, size_t calls, SolMessage* message) {
  const SolSink error = sink_for(message);
  if (calls > MOST_CALLS)
    return (SolResult)sol_fail(&error, SOL_INVALID, "%zu calls are past the limit of %d", calls, MOST_CALLS);
  return (SolResult)reserve(model, inputs, model && model->loaded.own_memory ? 1 : calls, &error);
}

SolResult sol_model_run(SolModel* model, const SolTensor* inputs, SolTensor* outputs, SolMessage* message) {
  const SolSink error = sink_for(message);
  SolWorkspace* workspace = NULL;
  const bool takes_turns = model && model->loaded.own_memory;
  if (takes_turns) pthread_mutex_lock(&model->turn);
  SolStatus status = borrow(model, inputs, &workspace, &error);
  if (status == SOL_OK) status = sol_workspace_run(workspace, inputs, outputs, &error);
  give_back(model, workspace);
  if (takes_turns) pthread_mutex_unlock(&model->turn);
  return (SolResult)status;
}
